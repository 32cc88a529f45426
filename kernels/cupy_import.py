"""Importing CuPy, and saying how to mend it when that fails."""

import sys
from types import ModuleType

import torch

from ..errors import RouteError


def cupy_cuda() -> ModuleType:
    """`cupy.cuda`, imported late so that the pack loads without it."""
    try:
        import cupy.cuda

        cupy.cuda.nvrtc.getVersion()
    except Exception as error:  # A mismatched or half-installed CuPy fails in many ways.
        package = f"cupy-cuda{(torch.version.cuda or '12').split('.')[0]}x"
        cause = next(iter(str(error).strip("=\n ").splitlines()), type(error).__name__)
        raise RouteError(
            f'CuPy cannot be loaded ({cause}). Install it with: "{sys.executable}" -m pip install {package}'
        ) from error
    return cupy.cuda
