"""The archive that the ComfyUI Registry publishes: the tracked files, without those that .comfyignore names."""

import shutil
import subprocess
import sys

import pytest

from comfyui_tacit import NODE_CLASS_MAPPINGS

from support.sandbox import ROOT
from support.workflows import video_frames

FOLDERS = {"adapters", "cli", "comfyui", "demo", "doctor", "files", "kernels", "nodes", "runner", "vae", "workflows"}
OTHER_THAN_CODE = {"LICENSE", "README.md", "pyproject.toml", "requirements.txt"}
# Nothing may come from the checkout, which pip has installed under the same name.
USE_IT = """
import importlib, pkgutil, runpy, sys
archive, *sys.argv[1:] = sys.argv[1:]
try:
    runpy.run_path(archive + "/__main__.py", run_name="__main__")
except SystemExit as stop:
    assert not stop.code
pack = sys.modules["comfyui_tacit"]
for module in pkgutil.walk_packages(pack.__path__, "comfyui_tacit."):
    assert importlib.import_module(module.name).__file__.startswith(archive)
assert pack.cli.main(["bench", "quick"]) == 2
assert not any(name.startswith("comfyui_tacit.benchmarks") for name in sys.modules)
print(*pack.NODE_CLASS_MAPPINGS)
"""


def tracked(*options):
    listing = subprocess.run(["git", "ls-files", *options], cwd=ROOT, capture_output=True, text=True, check=True)
    return set(listing.stdout.splitlines())


@pytest.fixture(scope="module")
def published():
    return tracked() - tracked("--cached", "--ignored", "--exclude-from=.comfyignore")


def test_it_holds_all_that_a_user_runs_and_no_more(published):
    scripts = {path for path in tracked() if "/" not in path and path.endswith(".py")}
    assert published == (tracked(*FOLDERS) - tracked("demo/train")) | scripts | OTHER_THAN_CODE


def test_it_loads_and_runs_the_demo(published, tacit_run, tmp_path):
    archive = tmp_path / "comfyui-tacit"
    for path in published:
        (archive / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, archive / path)
    demo = ["run", archive / "workflows" / "decode_latent.json", "--input-dir", tacit_run.folder, "--device", "cpu"]
    result = subprocess.run([sys.executable, "-c", USE_IT, archive, *demo], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert b"no benchmarks, since the ComfyUI Registry's archive leaves them out" in result.stderr
    assert result.stdout.splitlines()[-1].decode().split() == list(NODE_CLASS_MAPPINGS)
    assert video_frames(tmp_path / "output" / "video" / "Tacit_00001_.mp4").shape == (5, 16, 24, 3)
