"""A throwaway Python environment with the real pip, and an offline index of tiny stand-ins for torch and CuPy."""

import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pip

IS_WINDOWS = os.name == "nt"
ROOT = Path(__file__).parents[2]
_WINDOWS_NEEDS = ("SYSTEM", "TEMP", "USERPROFILE", "WINE")
NVRTC_FILE = "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
_CUPY_FILES = {
    "cupy/__init__.py": "",
    "cupy/cuda.py": f"""
import pathlib

class nvrtc:
    def getVersion():
        if not (pathlib.Path(__file__).parents[1] / {NVRTC_FILE!r}).exists():
            raise RuntimeError("CuPy failed to load libnvrtc.so.12")
""",
}
# Each needs what the real release does.
_INDEX = [
    ("numpy", "1.26.4", [], {}),
    ("numpy", "2.2.0", [], {}),
    ("numpy", "2.3.0", [], {}),
    ("cuda-pathfinder", "1.2.0", [], {}),
    ("cuda-pathfinder", "1.10.0", [], {}),
    ("nvidia-cuda-nvrtc-cu12", "12.8.93", [], {NVRTC_FILE: ""}),
    ("nvidia-cuda-nvrtc-cu12", "12.9.86", [], {NVRTC_FILE: ""}),
    *((f"cupy-cuda{cuda}x", "13.6.0", ["numpy>=1.22,<2.6"], _CUPY_FILES) for cuda in (11, 12, 13)),
    *((f"cupy-cuda{cuda}x", "14.2.0", ["numpy>=2,<2.6", "cuda-pathfinder>=1.3.4"], _CUPY_FILES) for cuda in (12, 13)),
]


def _wheel_files(name, version, requirements, files):
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = files | {
        f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {line}" for line in requirements)]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])}


def _lend(folder, path):
    if IS_WINDOWS:  # Links need privileges there.
        shutil.copytree(
            folder, path, ignore=shutil.ignore_patterns(".*", "tests", "__pycache__"), copy_function=shutil.copy
        )
    else:
        path.symlink_to(folder)


class Sandbox:
    def __init__(self, folder):
        self.folder = folder
        home, index, borrowed = folder / "my python é", folder / "index", folder.parent / "borrowed"
        venv.create(home, symlinks=not IS_WINDOWS)
        self.python = home / ("Scripts/python.exe" if IS_WINDOWS else "bin/python")
        self.site_packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
        index.mkdir()
        for name, version, requirements, files in _INDEX:
            with zipfile.ZipFile(index / f"{name.replace('-', '_')}-{version}-py3-none-any.whl", "w") as wheel:
                for path, text in _wheel_files(name, version, requirements, files).items():
                    wheel.writestr(path, text)
        # Bytecode is cached by path, so all sandboxes reach pip by the same one.
        if not borrowed.exists():
            borrowed.mkdir()
            _lend(pip.__path__[0], borrowed / "pip")
            _lend(ROOT, borrowed / "comfyui_tacit")
            # The start-up script that `make test-windows` gives its Python.
            if IS_WINDOWS and "sitecustomize" in sys.modules:
                shutil.copy(sys.modules["sitecustomize"].__file__, borrowed)
        self.environment = {
            **{name: value for name, value in os.environ.items() if IS_WINDOWS and name.startswith(_WINDOWS_NEEDS)},
            "PATH": "",
            "PYTHONPATH": str(borrowed),
            "PYTHONPYCACHEPREFIX": str(folder.parent / "bytecode"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": index.as_uri(),
        }

    def add(self, name, version, files=None):
        """Install a package whatever it conflicts with. Its files default to those in the index."""
        listed = next((entry[3] for entry in _INDEX if entry[:2] == (name, version)), {})
        for path, text in _wheel_files(name, version, [], listed | (files or {})).items():
            (self.site_packages / path).parent.mkdir(parents=True, exist_ok=True)
            (self.site_packages / path).write_text(text)

    def add_torch(self, cuda, hip=None, code="from . import version"):
        self.add("torch", "2.8.0+local", {"torch/__init__.py": code, "torch/version.py": f"{cuda=}\n{hip=}"})

    @property
    def packages(self):
        return {found.name: found.version for found in importlib.metadata.distributions(path=[str(self.site_packages)])}

    def run(self, *arguments):
        return self._run([self.python, *arguments])

    def follow(self, advice):
        """Run each command that a message recommends."""
        commands = re.findall("`(.+?)`", advice)
        assert commands, advice
        for command in commands:
            result = self._run(command if IS_WINDOWS else shlex.split(command))
            assert result.returncode == 0, result.stderr

    def _run(self, command):
        return subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True, text=True)
