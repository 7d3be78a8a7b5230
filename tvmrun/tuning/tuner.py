"""`tvmrun.tune`: search within a time limit, confirm the result in the whole model, check it, record it."""

import contextlib
import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from tvmrun import artifact, kernels  # noqa: F401  (first, to undo what importing TVM does to the process)
from tvmrun.compiler.calibration import calibrate
from tvmrun.compiler.driver import (
    Part,
    Sample,
    build_part,
    from_records,
    output_path,
    read_sample,
    write_checked,
)
from tvmrun.compiler.job import Job
from tvmrun.compiler.mixing import with_mix
from tvmrun.compiler.precision import CALIBRATED, split_sample
from tvmrun.errors import Error
from tvmrun.files import StrPath
from tvmrun.host import affinity, budget
from tvmrun.kernels.knobs import Knobs
from tvmrun.kernels.target import Target, host_target, named_targets
from tvmrun.records import log
from tvmrun.records.book import DEFAULT_FOLDER, Book
from tvmrun.runtime import settings
from tvmrun.runtime.inputs import make_inputs
from tvmrun.tuning.crew import Crew, Miss, Outcome, RemoteCrew
from tvmrun.tuning.farm import Farm
from tvmrun.tuning.machine import Machine
from tvmrun.tuning.report import Progress, TuneReport, WorkloadResult
from tvmrun.tuning.search import Search, Task
from tvmrun.tuning.timing import Comparison
from tvmrun.tuning.workshop import Plan, Workshop

ROUNDS = 12  # aimed at; more rounds learn more, and larger ones waste less on timing
MEASURE_SECONDS = 0.25
CONFIRM_SECONDS = 1.0
MOST_FAILURES_IN_A_ROW = 3
UNCHECKED_TOLERANCE = 1e-4


def tune(
    model: StrPath,
    output: StrPath | None = None,
    *,
    seconds: float = 60,
    logs: StrPath = DEFAULT_FOLDER,
    threads: int | None = None,
    cpus: affinity.Cpus | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    constants: Mapping[str, Any] | None = None,
    sample: Sample | None = None,
    precision: str = "fp32",
    max_error: float | None = None,
    target: str | Sequence[str] | None = None,
    rpc: str | None = None,
    key: str | None = None,
    progress: Callable[[Progress], object] | None = None,
) -> TuneReport:
    """Tune for about `seconds` in all, add the results to `logs`, and write the artifact.

    Workers use `cpus`, or else the cores that this process had when it imported tvmrun.
    With `rpc`, a TVM tracker's "HOST:PORT", it tunes for the servers under `key`, and times on them.
    The other options are `compile`'s. Dynamic dimensions are tuned at the size that `sample` has.
    """
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise Error(f"cannot tune for {seconds!r} seconds; give a positive number")
    if (rpc is None) != (key is None):
        raise Error("--rpc and --key go together: give the tracker's HOST:PORT, and the servers' key")
    targets = [] if target is None else _named_targets(target, rpc)
    start, path = time.monotonic(), output_path(model, output, sample)
    cores, reason = affinity.tuning_cpus(cpus)
    count = settings.resolve(threads=threads).chosen().get("threads")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tvmrun-tune-")))
        farm = None if rpc is None or key is None else stack.enter_context(Farm(rpc, key))
        machine = farm.join(cores, count, seconds) if farm else Machine.here(cores)
        job = Job(
            Path(model),
            shapes or {},
            constants or {},
            count or machine.threads,
            machine.target,
            precision,
            max_error,
            portable=farm is not None or target is not None,  # this CPU must add nothing to those
        )
        show = progress or (lambda _: None)
        run = Run(job, machine.identity, farm, Path(logs), folder, cores, reason, start, seconds, show)
        return run.complete(path, sample, targets)


def _named_targets(names: str | Sequence[str], rpc: str | None) -> list[Target]:
    if rpc is not None:
        raise Error("--rpc builds for the servers' own CPU; leave out --target")
    targets = named_targets(names)
    if (own := host_target().name) not in [each.name for each in targets]:
        raise Error(f"only {own} can be tuned on this CPU; add it to --target, or tune elsewhere with --rpc")
    return targets


class Run:
    def __init__(
        self,
        job: Job,
        cpu: str,
        farm: Farm | None,
        logs: Path,
        folder: Path,
        cpus: tuple[int, ...],
        reason: str,
        start: float,
        seconds: float,
        progress: Callable[[Progress], object],
        guided: bool = True,
    ) -> None:
        self.start, self.cpu, self.farm = start, cpu, farm
        self.job, self.logs, self.folder, self.cpus, self.reason = job, logs, folder, cpus, reason
        self.seconds, self.progress, self.guided = seconds, progress, guided
        self.trials = self.failures = 0
        self.layers: list[Task] = []
        self.default_times: list[float] = []
        self.defaults = folder / "defaults.tvmrun"

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        began = self.elapsed
        yield
        self.start = time.monotonic() - began

    def complete(self, path: Path, given: Sample | None, targets: Sequence[Target] = ()) -> TuneReport:
        """If there are `targets`, the artifact has them all; the first of the job's name is tuned."""
        self.show_progress()
        began = self.elapsed
        workshop = Workshop(self.job, budget.thread_budget())
        self.record([])  # an unwritable log should fail now, not a minute on
        book = Book.read(self.logs, self.job.target.name, self.job.threads, self.cpu)
        specs = workshop.imported.inputs
        sample = read_sample(given, specs)
        if self.job.precision in CALIBRATED:
            calibrated = replace(self.job, typical=calibrate(self.job, workshop.imported, sample))
            self.job = with_mix(calibrated, workshop.imported, from_records(book), sample)
            began, workshop = self.elapsed, Workshop(self.job, budget.thread_budget())
        own = next((each for each in targets if each.name == self.job.target.name), self.job.target)
        with self.clock_stopped():
            jobs = (replace(self.job, target=each) for each in targets if each != own)
            parts = [build_part(job, workshop.imported, targets, self.logs, sample) for job in jobs]
        first = split_sample(specs, sample)[0] if sample else make_inputs(specs)
        feed = {x.name: first[x.name] for x in specs if x.name in first}
        setup = (self.job, self.cpus, feed, self.folder)
        with workshop.session.codegen, RemoteCrew(*setup, self.farm) if self.farm else Crew(*setup) as crew:
            workshop.build([], self.defaults)
            tasks = {space.workload: Task(space, book.trials(space.workload)) for space in workshop.spaces}
            self.layers = [tasks[space.workload] for space in workshop.spaces]
            earlier, before = list(map(from_records(book), workshop.spaces)), self.defaults
            build_seconds = self.elapsed - began
            if any(earlier):
                workshop.build(earlier, before := self.folder / "before.tvmrun")
            crew.build_limit = 30 + 10 * build_seconds
            timing = crew.time_once(self.defaults)
            self.default_times, run_seconds = timing.layers, timing.total / 1e6
            crew.run_limit = 5 + 200 * run_seconds
            confirming = min(CONFIRM_SECONDS, self.seconds / 20)
            closing = 0.8 * build_seconds + 2 * (max(confirming, 15 * run_seconds) + crew.upload_seconds) + 1
            self.search(
                crew, Search(list(tasks.values()), len(book.by_workload), self.guided), closing, build_seconds
            )
            plan, comparison = self.confirm(crew, earlier, before, confirming)
        chosen = dict(zip((task.space.workload for task in self.layers), plan, strict=True))
        opened = artifact.read(before if plan is earlier else crew.paths[0])

        def accept(check: Mapping[str, Any]) -> None:
            if check["status"] != "passed" and not comparison.error <= UNCHECKED_TOLERANCE:
                raise Error(
                    f"the tuned model is {comparison.error:.1e} off the untuned one, so nothing was written. "
                    f"It could not be checked: {check['reason']}"
                )

        (build,) = opened.builds()
        build = build._replace(variant=msgspec.structs.replace(build.variant, suits=own.suits))
        part = Part(self.job, workshop.imported, build, lambda space: chosen.get(space.workload))
        parts.insert(targets.index(own) if targets else 0, part)
        write_checked(parts, path, sample, accept)
        winners = zip(self.layers, plan, earlier, comparison.candidate.layers, strict=True)
        new = {task: (knobs, taken) for task, knobs, old, taken in winners if knobs and knobs != old}
        self.record(
            [
                self.as_record(task, knobs, task.ratio(knobs), taken, True)
                for task, (knobs, taken) in new.items()
            ]
        )
        names = [layer.kernel for layer in opened.manifest.variants[0].layers if layer.workload]
        return TuneReport(
            path=path,
            threads=self.job.threads,
            cpus=self.cpus,
            cpus_reason=self.reason,
            worker_masks=sorted(map(list, crew.masks)),
            trials=self.trials,
            failures=self.failures,
            layers=len(self.layers),
            layers_with_records=sum(map(bool, earlier)),
            before_ms=comparison.baseline.total / 1e3,
            after_ms=comparison.candidate.total / 1e3,
            workloads=[
                WorkloadResult(
                    task.space.workload,
                    self.layers.count(task),
                    names[self.layers.index(task)],
                    old / 1e3,
                    new / 1e3,
                )
                for task, (old, new) in self.by_task(comparison).items()
            ],
            cpu=self.cpu,
            servers=self.farm.joined if self.farm else 0,
            servers_lost=self.farm.lost if self.farm else 0,
        )

    def search(self, crew: Crew, search: Search, closing: float, build_seconds: float) -> None:
        """Run rounds while there is time for one more and for `closing`. There is always a first."""
        size, round_seconds, failed = len(self.layers), 0.0, 0
        if build_seconds * 3 > self.seconds:
            size = math.ceil(size / 3)
        while self.layers and (
            self.trials == self.failures or self.elapsed + round_seconds + closing < self.seconds
        ):
            began = self.elapsed
            search.learn()
            rounds = [self.propose(search, size) for _ in range(crew.size)]
            if not any(fresh for _, fresh in rounds):
                return
            deadline = self.start + self.seconds - closing if self.trials > self.failures else math.inf
            results = crew.try_plans([plan for plan, _ in rounds], self.defaults, MEASURE_SECONDS, deadline)
            for (plan, fresh), result in zip(rounds, results, strict=True):
                self.observe(plan, fresh, result)
            measured = any(isinstance(result, Comparison) for result in results)
            failed = 0 if measured else failed + (Miss.FAILED in results)
            if failed == MOST_FAILURES_IN_A_ROW:
                raise Error(f"no candidate could be measured: {crew.last_failure}")
            round_seconds = self.elapsed - began
            wanted = min(self.seconds / ROUNDS, 10)
            size = max(
                min(round(size * wanted / round_seconds), math.ceil(0.8 * len(self.layers))),
                math.ceil(len(self.layers) / 3),
            )
            round_seconds = min(round_seconds, max(wanted, round_seconds / 2))
            self.show_progress()

    def propose(self, search: Search, size: int) -> tuple[list[Knobs], set[int]]:
        """Fresh knobs for `size` layers, drawn by their time. The others run the best so far once more."""
        plan = [task.ranking()[0] for task in self.layers]
        weights = [
            t / math.sqrt(1 + len(task.ratios))
            for t, task in zip(self.default_times, self.layers, strict=True)
        ]
        timed = [at for at, weight in enumerate(weights) if weight > 0]  # a branch may never have run
        drawn = sorted(timed, key=lambda at: search.rng.expovariate(weights[at]))[:size]
        counts = Counter(self.layers[at] for at in drawn)
        proposals = {task: search.propose(task, count) for task, count in counts.items()}
        fresh = {at: proposals[self.layers[at]].pop() for at in drawn if proposals[self.layers[at]]}
        return [fresh.get(at, knobs) for at, knobs in enumerate(plan)], set(fresh)

    def observe(self, plan: Sequence[Knobs], fresh: set[int], result: Outcome) -> None:
        self.trials += len(fresh)
        if isinstance(result, Miss):
            self.failures += len(fresh)
            if result is Miss.FAILED:
                self.record([self.as_record(self.layers[at], plan[at], None, None) for at in fresh])
            return
        self.default_times, records = result.baseline.layers, []
        for task, knobs, taken, default in zip(
            self.layers, plan, result.candidate.layers, self.default_times, strict=True
        ):
            if default > 0 and knobs != task.space.default:
                task.observe(knobs, taken / default)
                records.append(self.as_record(task, knobs, taken / default, taken))
        self.record(records)

    def confirm(self, crew: Crew, earlier: Plan, before: Path, seconds: float) -> tuple[Plan, Comparison]:
        """Race the best knobs against the earlier ones; drop those that lose, and all if the whole does."""
        plan: Plan = [task.ranking()[0] for task in self.layers]
        for last in (False, True):
            outcome = crew.race(plan, before, seconds)
            if isinstance(outcome, Miss):
                raise Error(f"the best candidates could not be measured together: {crew.last_failure}")
            result = outcome
            losers = {task for task, (old, new) in self.by_task(result).items() if new > old}
            kept = [old or task.space.default for task, old in zip(self.layers, earlier, strict=True)]
            revised = [
                old if task in losers else new for task, old, new in zip(self.layers, kept, plan, strict=True)
            ]
            if last or revised == plan:
                break
            plan = revised
        if result.candidate.total > result.baseline.total or plan == kept:
            return earlier, result._replace(candidate=result.baseline, error=0)
        return plan, result

    def by_task(self, result: Comparison) -> dict[Task, tuple[float, float]]:
        """Each workload's time in the baseline and in the candidate."""
        totals = dict.fromkeys(self.layers, (0.0, 0.0))
        for task, old, new in zip(self.layers, result.baseline.layers, result.candidate.layers, strict=True):
            totals[task] = totals[task][0] + old, totals[task][1] + new
        return totals

    def as_record(
        self, task: Task, knobs: Knobs, ratio: float | None, taken: float | None, winner: bool = False
    ) -> log.Record:
        identity = (task.space.workload, self.cpu, self.job.target.name, self.job.threads)
        return log.Record(
            log.FORMAT_VERSION,
            *identity,
            dict(knobs),
            ratio and round(ratio, 4),
            taken and round(taken, 2),
            winner,
        )

    def record(self, records: Sequence[log.Record]) -> None:
        log.append(self.logs, self.cpu, records)

    def show_progress(self) -> None:
        best = sum(
            t * task.ratio(task.ranking()[0]) for t, task in zip(self.default_times, self.layers, strict=True)
        )
        speedup = sum(self.default_times) / best if best else 1.0
        servers = self.farm.size if self.farm else 0
        self.progress(Progress(self.cpus, self.reason, self.elapsed, self.trials, speedup, self.cpu, servers))
