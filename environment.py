"""What this Python has installed and has been set to, and the commands that change its packages.

install.py loads this file by itself, so it imports only the standard library.
"""

import contextlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

Command = list[str]

# The pack loads on an older one, but not all of it works.
OLDEST_TORCH = "2.5"
# All of these unpack into the same `cupy` folder. cupy-wheel does not: it only depends on one of them.
_CUPY_PACKAGE = re.compile(r"cupy|cupy-cuda(?P<cuda>\d\d)\w+|cupy-rocm-[\d-]+|amd-cupy")
# CuPy 14 needs NumPy 2 and CUDA 12. This is the last release before it.
_LAST_CUPY_13 = "13.6.0"
# No CuPy up to 14.2 accepts this NumPy or a later one.
_NUMPY_BEYOND_CUPY = (2, 6)
# CuPy depends on these, and so do ComfyUI and torch.
_SHARED_WITH_CUPY = ("numpy", "cuda-bindings")
# pip refuses a whole list for one version that is not in the standard form.
_VERSION = re.compile(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+\w+(\.\w+)*)?")


def setting(variable: str) -> str:
    """In a Windows batch file, `set X="1" && ...` keeps the quotes and the space."""
    return os.environ.get(variable, "").strip().strip('"').strip()


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def major(version: str) -> int:
    return int(version.partition(".")[0])


def installed_packages() -> list[str]:
    names = set()
    for package in importlib.metadata.distributions():
        # What an interrupted pip leaves behind has no name, and each Python reports that in its own way.
        with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
            names.add(re.sub(r"[-_.]+", "-", package.name).lower())
    return sorted(names)


def installed_cupys() -> list[str]:
    return list(filter(_CUPY_PACKAGE.fullmatch, installed_packages()))


def pins(packages: Iterable[str]) -> list[str]:
    versions = ((package, version_of(package)) for package in packages)
    return [f"{package}=={version}" for package, version in versions if version and _VERSION.fullmatch(version)]


def cupy_conflict(cupys: Sequence[str], cuda: str | None) -> str | None:
    """Why these packages cannot serve a torch that was built for `cuda`."""
    if len(cupys) > 1:
        return f"{' and '.join(cupys)} are installed together, and overwrite each other's files"
    # Plain `cupy` comes from conda or from source, and its name does not say what it was built for.
    for name in set(cupys) - {"cupy"}:
        match = _CUPY_PACKAGE.fullmatch(name)
        built_for = f"CUDA {match['cuda']}" if match and match["cuda"] else "ROCm"
        if cuda and built_for != f"CUDA {major(cuda)}":
            return f"{name} is for {built_for}, but torch is built for CUDA {cuda}"
    return None


def is_portable(python: str | None = None) -> bool:
    """ComfyUI's Windows portable build, which starts Python with -s to hide the user's own packages."""
    return Path(python or sys.executable).parent.name == "python_embeded"


def python_command(python: str | None = None) -> Command:
    python = python or sys.executable
    return [python, "-s"] if is_portable(python) else [python]


def _uv() -> Command | None:
    if importlib.util.find_spec("uv"):
        return [*python_command(), "-m", "uv"]
    program = shutil.which(os.environ.get("UV") or "uv")
    return [program] if program else None


def pip_commands(install: Sequence[str], uninstall: Sequence[str] = ()) -> list[Command]:
    """The commands that change this Python's packages, with whichever installer it has."""
    has_pip = importlib.util.find_spec("pip") is not None
    if not has_pip and (uv := _uv()):
        first = []
        remove, add = ([*uv, "pip", verb, "--python", sys.executable] for verb in ("uninstall", "install"))
    else:
        first = [] if has_pip else [[*python_command(), "-m", "ensurepip"]]
        remove, add = [*python_command(), "-m", "pip", "uninstall", "-y"], [*python_command(), "-m", "pip", "install"]
    return [*first, *([[*remove, *uninstall]] if uninstall else []), [*add, *install]]


def numpy_is_too_new() -> bool:
    return tuple(map(int, re.findall(r"\d+", version_of("numpy") or "")[:2])) >= _NUMPY_BEYOND_CUPY


def cupy_requirements(cuda: str) -> list[str]:
    """Naming the releases that are there makes the installer pick a CuPy that fits them."""
    numpy = version_of("numpy")
    needs_cupy_13 = major(cuda) < 12 or (numpy is not None and major(numpy) < 2)
    cupy = f"cupy-cuda{major(cuda)}x" + (f"=={_LAST_CUPY_13}" if needs_cupy_13 else "")
    # Left free, a NumPy that no CuPy accepts is replaced by the newest that one does.
    return [cupy, *pins(name for name in _SHARED_WITH_CUPY if name != "numpy" or not numpy_is_too_new())]


def nvrtc_package(cuda: str) -> str:
    return f"nvidia-cuda-nvrtc-cu{major(cuda)}" if major(cuda) < 13 else "nvidia-cuda-nvrtc"


def nvrtc_requirement(cuda: str) -> str:
    """Keeps the release that is installed, since torch pins it."""
    package = nvrtc_package(cuda)
    installed = version_of(package)
    if installed and major(installed) == major(cuda):
        return f"{package}=={installed}"
    return f"{package}=={cuda}.*"


def _as_typed(command: Command) -> str:
    if sys.platform != "win32":
        return shlex.join(command)
    return " ".join(f'"{word}"' if re.search(r"[\s<>&|^(),;]", word) else word for word in command)


def as_advice(commands: Sequence[Command]) -> str:
    return "Run " + ", then ".join(f"`{_as_typed(command)}`" for command in commands)
