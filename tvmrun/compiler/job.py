"""What the user asked to have compiled, and the builds of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from onnx import TensorProto

from tvmrun import artifact
from tvmrun.artifact import Build, Manifest
from tvmrun.compiler.backend.build import build_variant
from tvmrun.compiler.backend.codegen import Codegen
from tvmrun.compiler.backend.lowering import Choose, Session
from tvmrun.compiler.frontend.importer import Imported, import_model
from tvmrun.compiler.graph import nodes_of
from tvmrun.compiler.pipeline import optimize
from tvmrun.compiler.precision import PRECISIONS
from tvmrun.errors import Error
from tvmrun.host import budget
from tvmrun.kernels.kernel import Typical
from tvmrun.kernels.target import Target, for_integers, host_target


@dataclass(frozen=True)
class Job:
    """A model, and all that the user has said about how to compile it."""

    source: Path
    shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    threads: int = 1  # that the model will run on
    target: Target = field(default_factory=host_target)
    precision: str = "fp32"
    max_error: float | None = None
    portable: bool = False  # if not, the code may use all that this CPU has
    layer_bits: Mapping[str, int] = field(default_factory=dict)  # what "auto" has chosen
    typical: Mapping[int, Typical] = field(default_factory=dict)  # by a node's position, from calibration

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise Error(f"precision {self.precision!r} is not known; choose among {', '.join(PRECISIONS)}")
        if self.target.gpu and self.precision != "fp32":
            raise Error(f"{self.target.name} has no precision {self.precision}; build it in fp32")
        if self.max_error is None:
            if self.precision == "auto":
                raise Error("precision auto needs a bound; add --max-error, such as 1e-2")
        elif not isinstance(self.max_error, int | float) or not 0 < self.max_error < math.inf:
            raise Error(f"an error of {self.max_error!r} is no bound; give a positive number, such as 1e-2")
        elif self.precision == "fp32":
            raise Error("--max-error bounds a lower precision; add --precision auto")

    def in_fp32(self) -> Self:
        return replace(self, precision="fp32", max_error=None, layer_bits={}, typical={})

    @property
    def fullest_target(self) -> Target:
        """With all that the code may use."""
        return self.target if self.portable else for_integers(self.target)

    def imported(self, outputs: Sequence[str] | None = None) -> Imported:
        imported = import_model(self.source, self.shapes, self.constants, outputs, self.fullest_target)
        return imported._replace(function=optimize(imported.function, self.target))

    def session(self, imported: Imported, compilers: int) -> Session:
        """Integer dot products are asked of the CPU only where they help, so that fp32 builds travel."""
        weights = {tensor.data_type for tensor in imported.model.graph.initializer}
        integers = self.precision != "fp32" or weights & {TensorProto.INT8, TensorProto.UINT8}
        target = self.fullest_target if integers else self.target
        bits = PRECISIONS[self.precision].bits
        nodes = nodes_of(imported.function) if self.typical else []
        return Session(
            Codegen(target, compilers),
            self.threads,
            lambda layer: self.layer_bits.get(layer, bits),
            {nodes[position].outputs[0]: each for position, each in self.typical.items()},
        )

    def build(self, imported: Imported, choose: Choose) -> Build:
        session = self.session(imported, budget.thread_budget())
        with session.codegen:
            return build_variant(imported.function, session, choose)


def write_draft(path: Path, imported: Imported, build: Build) -> Path:
    """An artifact to run at once and throw away."""
    artifact.write(path, Manifest(imported.inputs, imported.outputs, []), [build], durable=False)
    return path
