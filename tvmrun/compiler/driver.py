"""The whole compilation: import, optimise, build, check, write."""

import hashlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm

from tvmrun import artifact
from tvmrun.artifact import Build, Manifest, TensorSpec
from tvmrun.compiler.backend.lowering import Choose
from tvmrun.compiler.batching import rows_are_independent
from tvmrun.compiler.calibration import calibrate
from tvmrun.compiler.frontend.importer import Imported
from tvmrun.compiler.job import Job, write_draft
from tvmrun.compiler.mixing import with_mix
from tvmrun.compiler.precision import PRECISIONS, Feed, Yardstick, halves, split_sample
from tvmrun.compiler.verify import verify
from tvmrun.compiler.verify.trial import make_trial
from tvmrun.errors import Error
from tvmrun.files import StrPath, refuse_overwrite
from tvmrun.host import cpu, fitness
from tvmrun.kernels.target import Target, host_target, named_targets
from tvmrun.records.book import Book
from tvmrun.runtime import settings
from tvmrun.runtime.npz import read_npz
from tvmrun.version import __version__

type Sample = StrPath | Feed | Callable[[Sequence[TensorSpec]], Feed]


def from_records(book: Book) -> Choose:
    return lambda space: next(filter(space.allows, map(space.completed, book.best(space.workload))), None)


def _defaults(space: object) -> None:
    return None


def output_path(model: StrPath, output: StrPath | None, sample: object = None) -> Path:
    path = Path(model).with_suffix(".tvmrun") if output is None else Path(output)
    refuse_overwrite(path, model, sample if isinstance(sample, str | Path) else None)
    return path


def compile_model(
    model: StrPath,
    output: StrPath | None = None,
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    constants: Mapping[str, Any] | None = None,
    sample: Sample | None = None,
    logs: StrPath | None = None,
    threads: int | None = None,
    precision: str = "fp32",
    max_error: float | None = None,
    target: str | Sequence[str] | None = None,
) -> Path:
    """Compile an ONNX file, check the result against onnxruntime, and write it; return its path.

    `shapes` fixes inputs' dimensions and `constants` freezes inputs. `sample` is real input for the check.
    Kernels come from the tuning records in `logs` and those that ship, for `threads` threads.
    `target` names instruction sets or GPUs to build for in place of this CPU's own.
    A `precision` below fp32 must stay within `max_error` of it; "auto" is the fastest mix that does.
    """
    count = settings.resolve(threads=threads).threads
    targets = [host_target()] if target is None else named_targets(target)
    jobs = [
        Job(Path(model), shapes or {}, constants or {}, count, each, precision, max_error, target is not None)
        for each in targets
    ]
    path, imported = output_path(model, output, sample), jobs[-1].imported()
    feed = read_sample(sample, imported.inputs)
    parts = [build_part(job, imported, targets, logs, feed) for job in jobs]
    write_checked(parts, path, feed)
    return path


def read_sample(sample: Sample | None, inputs: Sequence[TensorSpec]) -> Feed | None:
    if callable(sample):
        return sample(inputs)
    return sample if sample is None or isinstance(sample, Mapping) else read_npz(Path(sample))


class Part(NamedTuple):
    """One variant. `choose` gives its knobs again, for finding a layer at fault."""

    job: Job
    imported: Imported  # the graph for this job's target, to which its calibration refers
    build: Build
    choose: Choose


def build_part(
    job: Job, imported: Imported, targets: Sequence[Target], logs: StrPath | None, feed: Feed | None
) -> Part:
    """For the job's target. `imported` may be for another of all the `targets`."""
    own = job.target
    # Where this CPU has a twin of its own, its records stay out of the variant for the others.
    has_twin = not own.suits and any(each.suits and each.name == own.name for each in targets)
    choose = _defaults if has_twin else from_records(Book.read(logs, own.name, job.threads))
    suited = imported if imported.target == job.fullest_target else job.imported()
    job = with_mix(replace(job, typical=calibrate(job, suited, feed)), suited, choose, feed)
    return Part(job, suited, job.build(suited, choose), choose)


def _check(part: Part, feeds: Sequence[Mapping[str, Any]], folder: Path) -> dict[str, Any]:
    """A lower precision is measured against an fp32 build, which is checked against the reference."""
    job, imported, build, choose = part
    draft = write_draft(folder / f"{job.target.name}-{job.precision}.tvmrun", imported, build)
    if job.precision != "fp32" and not fitness.obstacle(job.target):
        exact = job.in_fp32()
        check = _check(Part(exact, imported, exact.build(imported, choose), choose), feeds, folder)
        fair = halves(imported.inputs, feeds)[1] if job.precision == "auto" else feeds
        loss = Yardstick(folder / f"{job.target.name}-fp32.tvmrun", fair).loss(draft)
        if not loss["error"] <= (bound := job.max_error or PRECISIONS[job.precision].largest_error):
            raise Error(
                f"with precision {job.precision} the outputs are {loss['error']:.1e} off, past {bound:g}; "
                "compile with --precision auto and a lower --max-error, or in fp32"
            )
        return check | {"loss": {"precision": job.precision, **loss}}

    def rebuild(names: Sequence[str], probe: Path) -> None:
        partial = job.imported(names)
        write_draft(probe, partial, job.build(partial, choose))

    sample = feeds[0] if feeds else None
    return verify(
        job.source, draft, constants=imported.constants, types=imported.types, sample=sample, rebuild=rebuild
    )


def write_checked(
    parts: Sequence[Part],
    path: Path,
    sample: Mapping[str, Any] | None,
    accept: Callable[[Mapping[str, Any]], None] = lambda check: None,
) -> None:
    """Check each variant that this machine can run, and write them all unless `accept` raises."""
    imported = parts[0].imported
    feeds = [] if sample is None else split_sample(imported.inputs, sample)
    with tempfile.TemporaryDirectory(prefix="tvmrun-") as folder:
        checks = {part.job.target.name: _check(part, feeds, Path(folder)) for part in parts}
    passed = [check for check in checks.values() if check["status"] == "passed"]
    check = max(passed, key=lambda check: check["error"]) if passed else checks[parts[-1].job.target.name]
    check = check | {
        "unchecked_targets": [name for name, each in checks.items() if each["status"] != "passed"]
    }
    accept(check)
    independent = rows_are_independent(imported.model, imported.constants)
    manifest = Manifest(imported.inputs, imported.outputs, [], _provenance(parts[0].job), check, independent)
    artifact.write(path, manifest, [_with_trial(part) for part in parts])


def _with_trial(part: Part) -> Build:
    """A variant that this machine cannot run takes along what it needs to check itself."""
    if not fitness.obstacle(part.job.target):
        return part.build
    imported = part.imported
    native = replace(part.job, target=host_target()).build(imported, _defaults)
    with tempfile.TemporaryDirectory(prefix="tvmrun-") as folder:
        twin = write_draft(Path(folder, "twin.tvmrun"), imported, native)
        trial = make_trial(part.job.source, twin, imported.inputs, dict(imported.constants))
    return part.build._replace(trial=trial)


def _provenance(job: Job) -> dict[str, Any]:
    with job.source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    shapes = {
        name: [n if isinstance(n, str) else int(n) for n in shape] for name, shape in job.shapes.items()
    }
    constants = {
        name: np.array2string(np.asarray(value), threshold=16) for name, value in job.constants.items()
    }
    return {
        "source": str(job.source.absolute()),
        "source_sha256": digest,
        "tvmrun": __version__,
        "tvm": tvm.__version__,
        "llvm": str(tvm.target.codegen.llvm_version_major()),
        "cpu": cpu.name(),
        "options": {
            "shapes": shapes,
            "constants": constants,
            "threads": job.threads,
            "precision": job.precision,
            "max_error": job.max_error,
        },
    }
