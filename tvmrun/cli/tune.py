"""`tvmrun tune`"""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

import tvmrun
from tvmrun import artifact, config
from tvmrun.cli import options
from tvmrun.cli.inspect import describe_check
from tvmrun.cli.output import note, print_json, print_table
from tvmrun.files import refuse_overwrite
from tvmrun.host.affinity import format_cpus
from tvmrun.runtime.settings import resolve

if TYPE_CHECKING:
    from tvmrun.tuning.report import Progress, TuneReport

Rpc = Annotated[
    str | None, typer.Option("--rpc", metavar="HOST:PORT", help="Time on the servers of this TVM tracker.")
]
Key = Annotated[str | None, typer.Option("--key", metavar="KEY", help="The key of the servers, with --rpc.")]


def _show(progress: Progress, seconds: float) -> None:
    if not progress.trials:
        work = f"Timing on {progress.servers} x {progress.cpu}. Building" if progress.servers else "Tuning"
        note(f"{work} on cores {format_cpus(progress.cpus)}: {progress.cpus_reason}.")
        return
    line = f"{progress.seconds:3.0f} of {seconds:g} s, {progress.trials} candidates"
    line += f", about {progress.speedup:.2f}x"
    print(line, end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)


def _print_report(report: TuneReport) -> None:
    rows = [*sorted(report.workloads, key=lambda row: -row.before_ms)]
    times = [*rows, ("whole model", "", "", report.before_ms, report.after_ms)]
    print_table(
        ["workload", "kernel", "layers", "before ms", "after ms", "gain"],
        [
            (name, kernel, layers, f"{before:.3f}", f"{after:.3f}", f"{before / after:.2f}x" if after else "")
            for name, layers, kernel, before, after in times
        ],
        text_columns=2,
    )
    lost = f", {report.failures} of them lost to a crash or a hang" * bool(report.failures)
    note(
        f"Tried {report.trials} candidates on {report.threads} thread{'s' * (report.threads > 1)}{lost}. "
        f"{report.layers_with_records} of {report.layers} layers had records before."
    )
    if report.servers_lost:
        note(f"{report.servers_lost} of {report.servers} servers stopped answering.")
    note(f"The build is {describe_check(artifact.read(report.path).manifest.check)}.")
    print(report.path)


def command(
    model: options.OnnxPath,
    seconds: options.Seconds = 60,
    output: options.ArtifactOutput = None,
    shapes: options.Shapes = None,
    constants: options.Constants = None,
    sample: options.Sample = None,
    logs: options.Logs = None,
    precision: options.Precision = None,
    max_error: options.MaxError = None,
    target: options.Target = None,
    threads: options.Threads = None,
    cpus: options.Cpus = None,
    rpc: Rpc = None,
    key: Key = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
) -> None:
    """Search for the fastest kernels on this CPU, record them, and compile the model with them.

    Run it again, or after an interruption, and it goes on from its records.
    """
    configured = config.read(config_file)
    chosen = options.compile_options(configured, shapes, constants, sample, logs, precision, max_error)
    if output:
        refuse_overwrite(output, model, chosen.get("sample"), config_file)
    chosen = options.with_frames(chosen, configured)
    asked = resolve(threads=threads, config=configured).chosen()
    report = tvmrun.tune(
        model,
        output,
        seconds=seconds,
        threads=asked.get("threads"),
        cpus=cpus or asked.get("cpus"),
        target=target,
        rpc=rpc,
        key=key,
        progress=lambda progress: _show(progress, seconds),
        **chosen,
    )
    if as_json:
        workloads = [row._asdict() for row in report.workloads]
        print_json(report._asdict() | {"path": str(report.path), "workloads": workloads})
    else:
        _print_report(report)
