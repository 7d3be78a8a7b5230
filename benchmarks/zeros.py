"""What skipping zeros gains or costs: plain `compile` on one thread, raced against a build without it."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import tvmrun
from benchmarks import markdown, models
from tvmrun.diagnostics import peers
from tvmrun.kernels.arithmetic import Sparse
from tvmrun.records.book import Book

TRAINED = ("resnet18", "resnet50", "mobilenetv2", "detr")
RANDOM = ("resnext50", "densenet121")


def row(name, folder, seconds):
    def build(title):
        with mock.patch.object(Book, "best", return_value=[]):  # records would favour one side
            path = tvmrun.compile(models.get(name), folder / title, shapes=models.shapes(name), threads=1)
        return partial(tvmrun.load(path, threads=1).run, None)

    contestants = {"with": build("with.tvmrun")}
    with mock.patch.object(Sparse, "DEEPEST", 0):
        contestants["without"] = build("without.tvmrun")
    times = peers.race(contestants, models.feed(name), seconds=seconds / 2, rounds=30)
    skipping, plain = (1e3 * statistics.median(times[key]) for key in contestants)
    weights = "trained" if name in TRAINED else "random"
    return [
        models.CATALOGUE[name].title,
        weights,
        f"{plain:.2f}",
        f"{skipping:.2f}",
        f"**{plain / skipping:.2f}x**",
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zeros", description=__doc__)
    parser.add_argument("--seconds", type=float, default=8.0, help="for each model")
    parser.add_argument("--write", action="store_true", help="put the table in docs/benchmarks.md")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [row(name, Path(folder), options.seconds) for name in (*TRAINED, *RANDOM)]
    print(table := markdown.table(["Model", "Weights", "Without, ms", "With, ms", "Speed"], rows))
    if options.write:
        markdown.replace_section("zeros", table)


if __name__ == "__main__":
    main()
