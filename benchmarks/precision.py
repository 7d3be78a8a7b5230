"""Speed against error at each precision, beside OpenVINO's bf16 and both peers on a quantised file."""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from onnxruntime import quantization

import tvmrun
from benchmarks import markdown, models
from benchmarks.models import samples
from tvmrun.diagnostics import peers
from tvmrun.files import atomic_write
from tvmrun.host import cpu

MODELS = ("resnet18", "resnet50", "mobilenetv2", "minilm")
SEEN, UNSEEN = 16, 128
BOUNDS = (1e-3, 1e-2, 5e-2)
BUILDS = {
    **{f"tvmrun {name}": {"precision": name} for name in ("fp32", "16bit", "int8")},
    **{f"tvmrun auto {bound:g}": {"precision": "auto", "max_error": bound} for bound in BOUNDS},
}
ON_FILE = ("tvmrun", "onnxruntime", "OpenVINO")
RATIOS = {
    "16bit over our fp32": ("tvmrun 16bit", ["tvmrun fp32"]),
    "16bit over OpenVINO's bf16": ("tvmrun 16bit", ["OpenVINO bf16"]),
    "the quantised file over the faster peer": (
        "tvmrun, quantised file",
        [f"{x}, quantised file" for x in ON_FILE[1:]],
    ),
    "int8 over the faster peer on the quantised file": (
        "tvmrun int8",
        [f"{x}, quantised file" for x in ON_FILE[1:]],
    ),
}


def quantised_file(name, feeds, folder):
    """As its makers publish it, or else from onnxruntime's quantiser."""
    if f"{name}_quantized" in models.CATALOGUE:
        return models.get(f"{name}_quantized")
    if not (path := folder / f"{name}-qdq.onnx").exists():
        quantization.quant_pre_process(models.get(name), path, skip_symbolic_shape=True)
        reader = SimpleNamespace(get_next=functools.partial(next, iter(feeds), None))
        quantization.quantize_static(
            path, path, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
        )
    return path


def artifacts(name, feeds, folder):
    sample = {key: np.concatenate([feed[key] for feed in feeds]) for key in feeds[0]}
    jobs = {title: (models.get(name), options) for title, options in BUILDS.items()}
    jobs["tvmrun, quantised file"] = (quantised_file(name, feeds, folder), {})
    for title, (source, options) in jobs.items():
        if not (path := folder / f"{name} {title}.tvmrun").exists():
            tvmrun.compile(source, path, shapes=models.shapes(name), sample=sample, threads=1, **options)
        yield title, path


def measure(name, folder, seconds):
    """For each contestant: milliseconds, the worst error, the share of top-1 results kept, the mean error."""
    seen, unseen = samples.lots(name, SEEN)[0], samples.lots(name, UNSEEN)[1]
    source, quantised, feed = models.get(name), quantised_file(name, seen, folder), unseen[0]
    runners = {
        title: functools.partial(tvmrun.load(path, threads=1).run, None)
        for title, path in artifacts(name, seen, folder)
    }
    runners["OpenVINO fp32"] = peers.open_openvino(source, 1, feed)
    if "avx512_bf16" in cpu.features():
        runners["OpenVINO bf16"] = peers.open_openvino(source, 1, feed, "bf16")
    runners |= {
        f"{peer}, quantised file": peers.open_peer(peer.lower(), quantised, 1, feed) for peer in ON_FILE[1:]
    }
    times = peers.race(runners, feed, seconds=seconds, rounds=40)
    expected = list(map(peers.open_peer("onnxruntime", source, 1, feed), unseen))
    results = {}
    for title, run in runners.items():
        pairs = [(run(feed), wanted) for feed, wanted in zip(unseen, expected, strict=True)]
        errors = [peers.relative_difference(*pair) for pair in pairs]
        top1 = np.mean([ours[0].argmax(-1) == theirs[0].argmax(-1) for ours, theirs in pairs])
        results[title] = (1e3 * statistics.median(times[title]), max(errors), top1, statistics.mean(errors))
    return results


def listed(ratios):
    return ", ".join(f"{ratio:.2f}x" for ratio in ratios)


def report(results):
    titles = list(next(iter(results.values())))
    rows = [
        [title, *("{:.2f} ms, {:.0e}, {:.0%}".format(*each[title]) for each in results.values())]
        for title in titles
    ]
    lines = []
    for label, (ours, rivals) in RATIOS.items():
        if set(rivals) <= set(titles):
            ratios = [min(each[rival][0] for rival in rivals) / each[ours][0] for each in results.values()]
            mean = statistics.geometric_mean(ratios)
            line = f"- Speed of {label}: geometric mean **{mean:.2f}x** ({listed(ratios)})."
            if not rivals[0].startswith("tvmrun"):
                shares = (
                    each[ours][3] / min(each[rival][3] for rival in rivals) for each in results.values()
                )
                line += f" Mean error over the closer peer's: {listed(shares)}."
            lines.append(line)
    header = ["", *(models.CATALOGUE[name].title for name in results)]
    return "\n\n".join([markdown.table(header, rows), "\n".join(lines)])


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure((10, 7), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True).flat
    for panel, (name, each) in zip(panels, results.items(), strict=False):
        for number, (title, (milliseconds, error, *_)) in enumerate(each.items()):
            marker = "D" if "file" in title else "o" if title.startswith("tvmrun") else "s"
            speed = each["OpenVINO fp32"][0] / milliseconds
            panel.semilogx(error, speed, marker, color="k" if number == 10 else None, label=title, alpha=0.8)
        panel.set(title=models.CATALOGUE[name].title, ylim=(0, None))
        panel.grid(alpha=0.3)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.supxlabel("Largest difference from fp32 over the largest value")
    figure.supylabel("Speed over OpenVINO in fp32")
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=90)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each contestant")
    parser.add_argument("--keep", type=Path, help="a folder in which builds are kept and used again")
    parser.add_argument("--write", action="store_true", help="put the table and chart in the docs")
    options = parser.parse_args()
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        results = {
            name: measure(name, options.keep or Path(folder), options.seconds) for name in options.models
        }
    print(text := report(results))
    if options.write:
        chart = f"precision-{cpu.identity().lower()}.png"
        markdown.replace_section(f"precision {cpu.identity()}", f"![Speed against error]({chart})\n\n{text}")
        draw(results, markdown.PAGE.with_name(chart))


if __name__ == "__main__":
    main()
