"""The cache of compiled models, so that an .onnx path is compiled once and later starts at once.

An entry's name is a hash of all that decides its content, so entries never go stale and need no index.
Finding one imports neither TVM nor onnx, takes no lock and writes nothing.
"""

import functools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tvmrun import artifact
from tvmrun.errors import Error
from tvmrun.files import StrPath, atomic_write
from tvmrun.host import cpu

VARIABLE = "TVMRUN_CACHE_DIR"
_DEFAULT_LOGS = "tuning_logs"
_PACKAGE = Path(__file__).parent


def folder() -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("tvmrun")


def compiled(onnx_path: StrPath, **options: Any) -> Path:
    """The artifact for a model and options of `tvmrun.compile`, compiling it if the cache has none."""
    model = Path(onnx_path)
    digest = _file_digest(model)
    if found := _find(model, digest, options):
        return found
    with _locked(digest):
        # Another process may have compiled it while this one waited.
        return _find(model, digest, options) or _compile(model, digest, options)


def _file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    try:
        if path.exists() and not path.is_file():
            raise Error(f"cannot read {path}: it is not a regular file")
        with path.open("rb") as file:
            while chunk := file.read(1 << 18):
                digest.update(chunk)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()


@functools.cache
def _own_digest(package: Path) -> str:
    """Of tvmrun's source. An install from git can bring a corrected kernel under the same version number."""
    digest = xxhash.xxh3_128()
    for path in sorted(package.rglob("*.py"), key=str):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _describe(value: Any) -> Any:
    """An option as JSON that differs whenever its meaning does."""
    if isinstance(value, Mapping):
        return {str(name): _describe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return {"array": [str(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())]}
    return repr(value)


def _entry(model: Path, digest: str, external_files: list[str], options: Mapping[str, Any]) -> Path:
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(given.get("sample"), str | os.PathLike):
        given["sample"] = _file_digest(Path(given["sample"]))
    # By content, so that a model is compiled again once tuning has found better kernels.
    logs = Path(given.get("logs", _DEFAULT_LOGS))
    given["logs"] = sorted(_file_digest(log) for log in logs.glob("*.jsonl") if log.is_file())
    key = {
        "model": [digest, *(_file_digest(model.parent / name) for name in external_files)],
        "options": {name: described for name, value in given.items() if (described := _describe(value))},
        "cpu": [cpu.identity(), *sorted(cpu.features())],
        "version": _own_digest(_PACKAGE),
    }
    return folder() / f"{xxhash.xxh3_128_hexdigest(json.dumps(key, sort_keys=True).encode())}.tvmrun"


def _listing(digest: str) -> Path:
    """Where a model's external data files are listed, since only onnx can read them from the model."""
    return folder() / f"{digest}.json"


def _find(model: Path, digest: str, options: Mapping[str, Any]) -> Path | None:
    try:
        entry = _entry(model, digest, json.loads(_listing(digest).read_bytes()), options)
        artifact.read(entry)
    except OSError, ValueError, Error:  # missing or damaged: compiling again repairs it or says why not
        return None
    return entry


@contextmanager
def _locked(digest: str) -> Iterator[None]:
    import filelock

    lock = filelock.FileLock(folder() / f"{digest}.lock")
    try:
        # Entries are native code that this user will run, so others must not be able to add any.
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise Error(
            f"cannot write the cache {folder()}: {error.strerror}; set {VARIABLE} to a writable folder, "
            "or make an artifact with `tvmrun compile` and load that"
        ) from error
    try:
        yield
    finally:
        lock.release()


def _external_files(model: Path) -> list[str]:
    import onnx
    from google.protobuf.message import DecodeError, Message

    def locations(message: Message) -> Iterator[str]:
        if isinstance(message, onnx.TensorProto):
            yield from (entry.value for entry in message.external_data if entry.key == "location")
            return
        for field, value in message.ListFields():
            if field.message_type is not None:
                for child in [value] if isinstance(value, Message) else value:
                    yield from locations(child)

    try:
        return sorted(set(locations(onnx.load(model, format="protobuf", load_external_data=False))))
    except DecodeError:
        return []  # the compiler will say what is wrong with the file


def _compile(model: Path, digest: str, options: Mapping[str, Any]) -> Path:
    try:
        from tvmrun.compiler import compile_model

        external_files = _external_files(model)
    except ModuleNotFoundError as error:
        raise Error(
            f"{model} must be compiled, but {error.name} is not installed; "
            "run `tvmrun compile` where it is, and load the artifact"
        ) from error

    def current_entry() -> Path | None:
        try:
            return _entry(model, _file_digest(model), external_files, options)
        except Error:
            return None  # again the compiler has the better message

    entry, draft = current_entry(), folder() / f"{digest}.draft"
    try:
        compile_model(model, draft, **options)
        if entry is None or entry != current_entry():
            raise Error(f"{model} or its data changed while it was being compiled; try again")
        draft.replace(entry)
    finally:
        draft.unlink(missing_ok=True)
    with atomic_write(_listing(digest)) as file:
        file.write(json.dumps(external_files).encode())
    return entry
