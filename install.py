"""Installs the CuPy that matches torch, and changes nothing that is already there. ComfyUI-Manager runs this.

As a script it has the pack's root on sys.path, where `nodes` and `kernels` would hide other packages. So it imports
only the standard library, and loads environment.py by its path.
"""

import argparse
import importlib.metadata
import importlib.util
import runpy
import site
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__:
    from . import environment
else:  # The Windows portable build does not put a script's folder on sys.path.
    environment = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("environment.py"))))


def _torch_cuda(torch_folder: Path) -> str | None:
    # Importing torch takes seconds, and fails on the very machines that need mending.
    return runpy.run_path(str(torch_folder / "version.py")).get("cuda")


def _say(message: str) -> None:
    # ComfyUI-Manager reads this through a pipe, whose code page cannot encode every path.
    encoding = sys.stdout.encoding or "ascii"
    print(f"[Tacit] {message}".encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _install(requirements: Sequence[str]) -> int:
    _say(f"Installing {' '.join(requirements)}")
    # Every package is held at its release. The file's name is relative because uv splits a path at its spaces.
    commands = environment.pip_commands(["--only-binary", ":all:", "--constraint", "installed.txt", *requirements])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "installed.txt").write_text(
            "\n".join(environment.pins(environment.installed_packages())), encoding="utf-8"
        )
        if all(subprocess.run(command, cwd=folder, check=False).returncode == 0 for command in commands):
            return 0
    advice = environment.as_advice(environment.pip_commands(requirements))
    _say("That failed, so Tacit runs on torch alone.")
    if requirements[0].startswith("cupy") and environment.numpy_is_too_new():
        _say(
            f"NumPy {environment.version_of('numpy')} is too new for CuPy, and this script replaces no package. "
            f"{advice} with ComfyUI closed, which also installs the newest NumPy that CuPy accepts."
        )
    else:
        _say(f"{advice} to try again.")
    return 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Install the CuPy that matches this Python's torch.")
    parser.add_argument(
        "--fallback-cuda", choices=["12", "13"],
        help="if torch has no CUDA, install CuPy and NVRTC for this one: enough to compile kernels, not to run them",
    )  # fmt: skip
    fallback_cuda = parser.parse_args(argv).fallback_cuda
    if environment.is_portable():
        sys.path[:] = [folder for folder in sys.path if folder != site.getusersitepackages()]

    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        _say(f"{sys.executable} has no torch. Run install.py with the Python that runs ComfyUI.")
        return 1
    torch_cuda = _torch_cuda(Path(torch.origin).parent)
    cuda = torch_cuda or fallback_cuda
    if cuda is None:
        _say("This torch is not built for NVIDIA cards, so Tacit runs on torch alone and needs nothing more.")
        return 0

    cupys = environment.installed_cupys()
    by_hand = environment.as_advice(environment.pip_commands(environment.cupy_requirements(cuda), uninstall=cupys))
    if conflict := environment.cupy_conflict(cupys, cuda):
        _say(f"Nothing was changed, as other packs may use CuPy, but {conflict}. {by_hand} to get Tacit's kernels.")
        return 0
    if not cupys and environment.major(cuda) < 12:
        # Such builds are mostly ZLUDA's, where nobody knows what loading CuPy does.
        _say(f"On CUDA {cuda} the kernels are untested, so Tacit runs on torch alone. {by_hand} to try them.")
        return 0

    missing = [] if cupys else environment.cupy_requirements(cuda)
    if torch_cuda is None and environment.version_of(environment.nvrtc_package(cuda)) is None:
        missing.append(environment.nvrtc_requirement(cuda))
    if not missing:
        _say(f"{cupys[0]} is already installed.")
        return 0
    return _install(missing)


if __name__ == "__main__":
    sys.exit(main())
