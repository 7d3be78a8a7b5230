"""Reading a config file, with a one-line message for each way that it can be wrong."""

import difflib
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import msgspec.inspect
from msgspec.inspect import LiteralType, StructType, Type, UnionType

from tvmrun.config.schema import FORMAT_VERSION, Config
from tvmrun.errors import Error
from tvmrun.files import StrPath

MAX_BYTES = 4 << 20

type Key = tuple[str, ...]  # the names of its tables, then its own


def read(path: StrPath | Config | None) -> Config:
    """The config in a TOML file. None gives the defaults, and a Config is passed through."""
    if path is None:
        return Config()
    if isinstance(path, Config):
        return path
    document = _parse(Path(path))
    version = document.get("version", FORMAT_VERSION)
    if isinstance(version, int) and version != FORMAT_VERSION:  # the schema names a wrong type
        raise Error(
            f"{path} has version {version}, and this tvmrun reads version {FORMAT_VERSION}; "
            "upgrade tvmrun or correct the key"
        )
    try:
        _check_table(document, _schema())
        config = msgspec.convert(document, Config)
    except (msgspec.ValidationError, Error) as error:
        raise Error(f"{path}: {str(error).replace('`$.', '`').replace(' | null', '')}") from None
    return msgspec.structs.replace(config, path=Path(path).absolute())


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise Error(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a config; give a TOML file")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise Error(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text; save the config as UTF-8") from None
    except RecursionError:
        raise Error(f"{path} nests too deeply to be a config; give a TOML file") from None
    except ValueError as error:
        raise Error(f"{path} is not valid TOML: {error}") from None


def _declared(kind: Type, key: Key = ()) -> Iterator[tuple[Key, Type]]:
    """Every key and table at or below `key`, once with each type that it may have."""
    yield key, kind
    if isinstance(kind, UnionType):
        for member in kind.types:
            yield from _declared(member, key)
    elif isinstance(kind, StructType):
        for field in kind.fields:
            yield from _declared(field.type, (*key, field.encode_name))


def _schema() -> dict[Key, list[str]]:
    """Each key of the file, with its choices if it takes one of some words."""
    schema: dict[Key, list[str]] = {}
    for key, kind in _declared(msgspec.inspect.type_info(Config)):
        values = kind.values if isinstance(kind, LiteralType) else ()
        schema.setdefault(key, []).extend(value for value in values if isinstance(value, str))
    del schema[()], schema["path",]
    return schema


def _check_table(document: dict[str, Any], schema: dict[Key, list[str]], table: Key = ()) -> None:
    """Refuse unknown keys and choices, and give each choice the schema's letter case."""
    siblings = sorted(key[-1] for key in schema if key[:-1] == table)
    if not siblings:  # the keys are the user's own, such as the names of inputs
        return
    for name, value in document.items():
        key = (*table, name)
        if key not in schema:
            raise Error(f"unknown key {'.'.join(key)!r}; {_suggest(name, siblings, schema)}")
        if isinstance(value, dict):
            _check_table(value, schema, key)
        elif isinstance(value, str) and (choices := {word.lower(): word for word in schema[key]}):
            if value.lower() not in choices:
                raise Error(f"{'.'.join(key)} cannot be {value!r}; choose among {', '.join(schema[key])}")
            document[name] = choices[value.lower()]


def _suggest(name: str, siblings: list[str], known: Iterable[Key]) -> str:
    homes = sorted(key[:-1] for key in known if key[-1] == name)
    if homes:
        places = (f"under [{'.'.join(home)}]" if home else "above the first table" for home in homes)
        return f"it belongs {' or '.join(places)}"
    if close := difflib.get_close_matches(name.lower(), siblings, n=1):
        return f"did you mean {close[0]!r}?"
    return f"the keys here are {', '.join(siblings)}"
