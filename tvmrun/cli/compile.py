import time

import tvmrun
from tvmrun import artifact, config
from tvmrun.cli import options
from tvmrun.cli.inspect import describe_check
from tvmrun.cli.output import note
from tvmrun.files import refuse_overwrite
from tvmrun.runtime.settings import resolve


def command(
    model: options.OnnxPath,
    output: options.ArtifactOutput = None,
    shapes: options.Shapes = None,
    constants: options.Constants = None,
    sample: options.Sample = None,
    logs: options.Logs = None,
    precision: options.Precision = None,
    max_error: options.MaxError = None,
    target: options.Target = None,
    threads: options.Threads = None,
    config_file: options.ConfigFile = None,
) -> None:
    """Compile an ONNX model into one file, check it against a reference, and print the file's path.

    --threads only picks the tuning records: the artifact runs on any number of threads.
    """
    configured = config.read(config_file)
    chosen = options.compile_options(configured, shapes, constants, sample, logs, precision, max_error)
    if output:
        refuse_overwrite(output, model, chosen.get("sample"), config_file)
    chosen = options.with_frames(chosen, configured)
    start = time.monotonic()
    path = tvmrun.compile(
        model, output, threads=resolve(threads=threads, config=configured).threads, target=target, **chosen
    )
    check = describe_check(artifact.read(path).manifest.check)
    note(f"Compiled in {time.monotonic() - start:.1f} s; {check}.")
    print(path)
