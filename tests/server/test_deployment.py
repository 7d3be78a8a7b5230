"""The shipped configs and the Ray example."""

import json
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import cv2
import numpy as np
import yaml
from packaging.requirements import Requirement

from benchmarks.server.client import deploy_command, running
from tests.models import reference
from tests.server.wire import GOOD, ask, get
from tvmrun import config
from tvmrun.config.server import Server

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"


def link_distribution(name, site):
    distribution = metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(distribution.locate_file(top))
    for requirement in map(Requirement, distribution.requires or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            link_distribution(requirement.name, site)


def test_the_sample_config_holds_the_defaults():
    assert config.read(CONFIGS / "server.toml").server == Server()


def test_the_final_image_has_all_that_serving_needs(folder, server, tmp_path):
    final_stage = (CONFIGS / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    for name in re.search(r"^RUN pip install --no-cache-dir (.*)", final_stage, re.MULTILINE)[1].split():
        link_distribution(name, tmp_path)
    assert not (tmp_path / "tvm").exists()
    (tmp_path / "tvmrun").symlink_to(ROOT / "tvmrun")
    python, *arguments = deploy_command(folder / "scorer.tvmrun", "--config", CONFIGS / "server.toml")
    with running([python, "-S", "-E", *arguments], cwd=tmp_path) as bare:
        assert ask(bare, GOOD) == (200, ask(server, GOOD)[1])


def test_the_kubernetes_probes_pass_and_the_grace_covers_draining(server):
    deployment, _ = yaml.safe_load_all((CONFIGS / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert get(server, container[probe]["httpGet"]["path"])[0] == 200
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + Server().drain_seconds


def test_ray_runs_a_folder_with_each_actor_on_its_share(folder, tmp_path, monkeypatch):
    colours = np.random.default_rng(0).integers(0, 256, (6, 1, 1, 3), np.uint8)
    images = colours.repeat(32, 1).repeat(32, 2)
    for index, image in enumerate(images):
        cv2.imwrite(str(tmp_path / f"image {index}.PNG"), image)
    (tmp_path / "torn.jpg").write_bytes(b"no picture")
    monkeypatch.setenv("TVM_NUM_THREADS", "8")  # the share must win over what the node says
    command = [sys.executable, ROOT / "examples/ray_folder.py", folder / "classifier.tvmrun", tmp_path]
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # tmp_path is too long for Ray's sockets
        monkeypatch.setenv("TMPDIR", scratch)
        result = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr
        assert not list(Path(scratch).iterdir())
    assert "7 images; threads in each actor: 1" in result.stderr
    *lines, torn = map(json.loads, result.stdout.splitlines())
    assert torn == {"path": str(tmp_path / "torn.jpg"), "error": "not a readable image"}
    for image, line in zip(images, lines, strict=True):
        feed = {"input": (image[None, :, :, ::-1].transpose(0, 3, 1, 2) / 255).astype(np.float32)}
        ((logits,),) = reference(folder / "classifier.onnx", feed)
        assert [entry["index"] for entry in line["top"]] == np.argsort(-logits)[:5].tolist()
        np.testing.assert_allclose(
            line["top"][0]["score"], 1 / np.exp(logits - logits.max()).sum(), atol=1e-3
        )
