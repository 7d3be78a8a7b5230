"""Run a model over a folder of images with Ray Data, and print a line of JSON for each.

    python examples/ray_folder.py resnet18.tvmrun photos/ --actors 4 --cpus-per-actor 2

With --address it joins a cluster, whose nodes need tvmrun and must see the same paths.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import cv2

import tvmrun
from tvmrun import config
from tvmrun.deploy.video.postprocess import Postprocessor
from tvmrun.deploy.video.preprocess import Preprocessor

IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


class Predictor:
    """Ray counts an actor's CPUs but does not hold it to them, so each library is told its share."""

    def __init__(self, model_path, settings, cpus):
        cv2.setNumThreads(1)
        # Unbound, because every actor on a node would bind to the same first cores.
        self.model = tvmrun.load(model_path, threads=cpus, bind=False)
        self.preprocess = Preprocessor(self.model.get_inputs(), settings.preprocess)
        self.postprocess = Postprocessor(self.model.get_inputs(), self.model.get_outputs(), settings)

    def __call__(self, row):
        image = cv2.imread(row["item"])
        if image is None:
            result = {"error": "not a readable image"}
        else:
            result = self.postprocess(self.model.run(None, self.preprocess(image)), image)
        line = json.dumps({"path": row["item"], **result}, default=lambda array: array.tolist())
        return {"line": line, "threads": self.model.settings.threads}


@contextmanager
def connected_ray(address, cpus):
    """Join the cluster at `address`, or start one on loopback that reports to nobody and leaves no file."""
    with tempfile.TemporaryDirectory() as home:
        if address is None:
            # Even with usage statistics off, Ray asks the clouds' metadata services where it is running,
            # unless it finds this file.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            # The last variable, despite its name, keeps Ray to loopback on Linux too. It is read on import.
            os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
            # Under `uv run`, Ray would copy the current folder and install all its packages again.
            os.environ.update(RAY_TMPDIR=home, RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
        import ray

        local = {} if address else {"num_cpus": cpus, "include_dashboard": False}
        with ray.init(address or "local", log_to_driver=False, **local):
            yield ray


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="an artifact, or an .onnx file")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--config", type=Path, help="pre- and post-processing, as for `tvmrun deploy`")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--cpus-per-actor", type=int, default=1)
    parser.add_argument("--address", help="a Ray cluster; without it, one is started on this machine")
    args = parser.parse_args()

    found = args.folder.absolute().rglob("*")
    paths = sorted(str(path) for path in found if path.suffix.lower() in IMAGE_SUFFIXES)
    if not paths:
        raise tvmrun.Error(f"there are no images in {args.folder}")
    settings = config.read(args.config and args.config.absolute())
    # Here a mistake is one line, and an .onnx file is compiled once for all the actors.
    artifact = Predictor(args.model, settings, args.cpus_per_actor).model.path

    with connected_ray(args.address, args.actors * args.cpus_per_actor) as ray:
        ray.data.DataContext.get_current().execution_options.preserve_order = True
        rows = ray.data.from_items(paths).map(
            Predictor,
            fn_constructor_args=(artifact, settings, args.cpus_per_actor),
            compute=ray.data.ActorPoolStrategy(size=args.actors),
            num_cpus=args.cpus_per_actor,
        )
        threads = 0
        for row in rows.iter_rows():
            print(row["line"])
            threads = max(threads, row["threads"])
    print(f"{len(paths)} images; threads in each actor: {threads}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except tvmrun.Error as error:
        sys.exit(str(error))
