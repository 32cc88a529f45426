"""The wheel holds the whole pack: setuptools silently drops what pyproject.toml does not list."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def is_shipped(path):
    return path.endswith(".py") if "/" not in path else not path.startswith((".", "docs/", "tests/"))


def test_the_wheel_holds_every_tracked_file_of_the_pack(tmp_path):
    tracked = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    tracked = tracked.splitlines()
    # A copy, since a stale build/ in the checkout would ship deleted files.
    for path in tracked:
        (tmp_path / "source" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, tmp_path / "source" / path)
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, tmp_path / "source"]
    subprocess.run(command, cwd=tmp_path, check=True)

    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {f"comfyui_tacit/{path}" for path in tracked if is_shipped(path)}
