"""A child Python with this copy of the package. pip may not have installed it, and its folder may have any name."""

import sys
from pathlib import Path

_LOAD_PACKAGE = """\
import importlib.util, sys
spec = importlib.util.spec_from_file_location("comfyui_tacit", {init!a})
sys.modules["comfyui_tacit"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["comfyui_tacit"])
"""


def child_command(code: str) -> list[str]:
    """Runs `code`, which can import `comfyui_tacit`, with unbuffered output."""
    init = Path(__file__).absolute().parents[2] / "__init__.py"
    return [sys.executable, "-u", "-c", _LOAD_PACKAGE.format(init=str(init)) + code]
