"""Arguments and options that several verbs share. None always means that the user did not say."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from numpy.typing import NDArray

from tvmrun import config
from tvmrun.errors import Error
from tvmrun.runtime.npz import read_npz

if TYPE_CHECKING:
    from tvmrun.runtime.model import Model

_MOST_SECONDS = 3600


def _check_seconds(seconds: float) -> float:
    if not 0 < seconds <= _MOST_SECONDS:
        raise Error(f"--time {seconds:g} makes no sense; give seconds above 0 and up to {_MOST_SECONDS}")
    return seconds


ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An artifact, or an .onnx file to compile into the cache.")
]
OnnxPath = Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The model to compile.")]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE.toml", help="Settings; flags take precedence.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Diff = Annotated[
    Path | None,
    typer.Option("--diff", metavar="OTHER.json", help="Compare with another machine's --json report."),
]

Threads = Annotated[
    int | None,
    typer.Option("--threads", metavar="N", help="Threads that compute. Default: what mask and quota allow."),
]
Bind = Annotated[
    bool | None, typer.Option("--bind/--no-bind", help="Keep each worker to one core. Default: off.")
]
ExcludeWorker0 = Annotated[
    bool | None,
    typer.Option(
        "--exclude-worker0/--no-exclude-worker0", help="Let the calling thread be worker 0. Default: on."
    ),
]
Cpus = Annotated[
    str | None, typer.Option("--cpus", metavar="LIST", help="The cores that workers may use, as in 0-3,6.")
]
Spin = Annotated[
    int | None, typer.Option("--spin", metavar="N", help="Yields before an idle worker sleeps. Default: few.")
]

ArtifactOutput = Annotated[
    Path | None,
    typer.Option("-o", "--output", metavar="MODEL.tvmrun", help="The artifact. Default: beside the model."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x3x224x224", help="Fix an input's shape. Repeatable."),
]
Constants = Annotated[
    list[str] | None,
    typer.Option("--const", metavar="NAME=VALUE", help="Fix an input's value: 5, true, [1,2]. Repeatable."),
]
Sample = Annotated[
    Path | None,
    typer.Option("--sample", metavar="X.npz", help="Inputs to check the build on; or a video or images."),
]
Logs = Annotated[
    Path | None, typer.Option("--logs", metavar="DIR", help="Tuning records. Default: ./tuning_logs.")
]
Precision = Annotated[
    str | None, typer.Option("--precision", metavar="fp32|16bit|int8|auto", help="Trade accuracy for speed.")
]
MaxError = Annotated[
    float | None, typer.Option("--max-error", metavar="E", help="The most that a lower precision may cost.")
]
Target = Annotated[
    str | None,
    typer.Option(
        "--target",
        metavar="T[,T]",
        help="x86-64-v2, -v3, -v4, aarch64 or cuda:sm_NN. Default: this CPU's best.",
    ),
]
Inputs = Annotated[
    Path | None, typer.Option("--input", metavar="X.npz", help="Inputs by name. Default: made up.")
]
Seconds = Annotated[
    float, typer.Option("--time", metavar="SECONDS", callback=_check_seconds, help="How long to measure.")
]


def with_frames(chosen: dict[str, Any], configured: config.Config) -> dict[str, Any]:
    """Any sample but an .npz file is a video or images, read once the model's inputs are known."""
    if "sample" not in chosen or chosen["sample"].suffix.lower() == ".npz":
        return chosen
    from tvmrun.deploy.video.sample import sample_of

    return chosen | {"sample": functools.partial(sample_of, chosen["sample"], configured)}


def feed_for(model: Model, inputs: Path | None) -> dict[str, NDArray[Any]]:
    from tvmrun.runtime.inputs import make_inputs

    return read_npz(inputs) if inputs else make_inputs(model.get_inputs())


def _assignments(flag: str, example: str, texts: list[str] | None) -> Iterator[tuple[str, str]]:
    seen = set()
    for text in texts or []:
        name, _, value = text.rpartition("=")  # ONNX names may hold any character
        if not name or not value:
            raise Error(f"{flag} {text!r} is not NAME=VALUE; write it as in {flag} {example}")
        if name in seen:
            raise Error(f"{flag} is given twice for {name!r}; keep one")
        seen.add(name)
        yield name, value


def parse_shapes(texts: list[str] | None) -> dict[str, tuple[int | str, ...]]:
    """Sizes are joined by x or by commas. A name, which may itself hold an x, keeps a size free."""
    shapes = {}
    for name, value in _assignments("--shape", "input=1x3x224x224", texts):
        listed = value.strip("[]() ")
        sizes = [size.strip() for size in re.split("," if "," in listed else "[xX]", listed.rstrip(","))]
        if not all(re.fullmatch(r"[0-9]{1,18}", size) or size.isidentifier() for size in sizes):
            raise Error(f"--shape {name}={value} has a bad size; write it as in --shape {name}=1x3x224x224")
        shapes[name] = tuple(size if size.isidentifier() else int(size) for size in sizes)
    return shapes


def parse_constants(texts: list[str] | None) -> dict[str, Any]:
    constants = {}
    for name, value in _assignments("--const", "k=5", texts):
        try:
            constants[name] = json.loads(f"[{value}]" if re.match(r"[^\[]*,", value) else value.lower())
        except ValueError, RecursionError:
            raise Error(f"--const {name}={value} has a bad value; write 5, 0.5, true or [1,2]") from None
    return constants


def compile_options(
    configured: config.Config,
    shapes: list[str] | None,
    constants: list[str] | None,
    sample: Path | None,
    logs: Path | None,
    precision: str | None,
    max_error: float | None,
) -> dict[str, Any]:
    """Arguments for `tvmrun.compile` and `tvmrun.tune`: the flags over the config's [compile] table."""
    options = configured.compile_options()
    options |= {
        "shapes": options.get("shapes", {}) | parse_shapes(shapes),
        "constants": options.get("constants", {}) | parse_constants(constants),
        "sample": sample or options.get("sample"),
        "precision": precision or options.get("precision"),
        "max_error": options.get("max_error") if max_error is None else max_error,
        "logs": logs or options.get("logs"),
    }
    return {name: value for name, value in options.items() if value or value == 0}
