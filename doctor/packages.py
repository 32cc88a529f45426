"""Checks of this Python and its packages, which need no torch."""

import importlib
import importlib.util
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from .. import environment
from .advice import install_torch
from .finding import Finding, gist

_ROOT = Path(__file__).parents[1]
_PACKAGE_OF = {name: name for name in ("numpy", "safetensors", "av", "psutil", "tqdm")} | {"PIL.Image": "Pillow"}


def _own_version() -> str | None:
    project = _ROOT / "pyproject.toml"
    match = re.search(r'^version = "(.+)"', project.read_text(encoding="utf-8"), re.M) if project.is_file() else None
    return match[1] if match else environment.version_of("comfyui-tacit")


def check_python() -> Iterator[Finding]:
    yield Finding("Tacit", "ok", f"{_own_version()} in {_ROOT}")
    yield Finding("Python", "ok", f"{platform.python_version()} on {platform.platform()}, {sys.executable}")


def check_libraries() -> Iterator[Finding]:
    if importlib.util.find_spec("torch") is None:
        return  # This is most likely the wrong Python, so installing into it would not help.
    sound = []
    for module, package in _PACKAGE_OF.items():
        version = environment.version_of(package)
        try:
            importlib.import_module(module)
        except Exception as error:  # A damaged package fails in many ways.
            commands = (
                environment.pip_commands([f"{package}=={version}"], uninstall=[package])
                if version
                else environment.pip_commands([package])
            )
            yield Finding(package, "fault", f"cannot be imported: {gist(error)}", f"{environment.as_advice(commands)}.")
        else:
            sound.append(f"{package} {version}")
    if sound:
        yield Finding("Libraries", "ok", ", ".join(sound))


def check_torch_import() -> Finding | None:
    """The fault, if there is one."""
    try:
        importlib.import_module("torch.cuda")
    except Exception as error:  # A missing library is an OSError, an ImportError or a ValueError.
        version = environment.version_of("torch")
        if version is None:
            fix = f"Use the Python that runs ComfyUI. If this is the one: {install_torch('for this machine')}"
        else:
            fix = install_torch("afresh")
            if sys.platform == "win32":
                fix = f"If a DLL is not found, install Microsoft's Visual C++ Redistributable. Otherwise: {fix}"
        return Finding("torch", "fault", f"{version or ''} cannot be imported: {gist(error)}".lstrip(), fix)
    return None


def list_cupys() -> Finding:
    names = ", ".join(f"{name} {environment.version_of(name)}" for name in environment.installed_cupys())
    return Finding("CuPy", "note", f"{names or 'not installed'}. It and the cards cannot be tested without torch")
