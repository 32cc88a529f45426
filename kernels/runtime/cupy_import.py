"""Importing CuPy, and saying how to mend it when that fails."""

import functools
import importlib.util
import warnings
from types import ModuleType

import torch

from ... import environment
from ...errors import RouteError
from .nvrtc_library import preload_nvrtc


class CupyError(RouteError):
    """CuPy cannot be used until the user does what `fix` says."""

    def __init__(self, cause: str, fix: str = "") -> None:
        """The loader raises errors again from their text alone, which then holds the fix."""
        self.cause, self.fix = cause, fix and f"{fix}, and restart"
        super().__init__(f"{cause}. {self.fix}" if fix else cause)


class NvrtcError(CupyError):
    """CuPy is sound, but the compiler library that it calls is missing or damaged."""


def _cuda() -> str:
    """torch's CUDA. Without one kernels can still be compiled, with the CUDA that CuPy was built for."""
    return torch.version.cuda or ("13" if environment.version_of("cupy-cuda13x") else "12")


def _reinstall_cupy() -> str:
    commands = environment.pip_commands(environment.cupy_requirements(_cuda()), uninstall=environment.installed_cupys())
    return environment.as_advice(commands)


def reinstall_nvrtc() -> str:
    package = environment.nvrtc_package(_cuda())
    damaged = [package] if environment.version_of(package) else []
    return environment.as_advice(environment.pip_commands([environment.nvrtc_requirement(_cuda())], uninstall=damaged))


def _gist(error: BaseException) -> str:
    # CuPy wraps the loader's one useful line in a page of general advice.
    error = error.__cause__ or error
    return next(iter(str(error).strip("=\n ").splitlines()), type(error).__name__)


def _diagnose(error: Exception) -> CupyError:
    words = f"{error} {error.__cause__}".lower()
    if "insufficientdriver" in words:
        return CupyError(f"CuPy finds no driver for CUDA {_cuda()}", "Install the newest NVIDIA driver")
    # An ImportError on Windows lists every library that CuPy can use, so there only its cause counts.
    if "nvrtc" in (_gist(error).lower() if isinstance(error, ImportError) else words):
        return NvrtcError(f"CuPy cannot load NVRTC, the CUDA compiler library ({_gist(error)})", reinstall_nvrtc())
    numpy = environment.version_of("numpy")
    cupy = next(map(environment.version_of, environment.installed_cupys()), None)
    if cupy and numpy and environment.major(cupy) >= 14 and environment.major(numpy) < 2:
        return CupyError(f"CuPy {cupy} needs NumPy 2, but NumPy is {numpy}", _reinstall_cupy())
    return CupyError(f"CuPy cannot be loaded ({_gist(error)})", _reinstall_cupy())


@functools.cache
def _prepare_import() -> None:
    if conflict := environment.cupy_conflict(environment.installed_cupys(), torch.version.cuda):
        raise CupyError(conflict, _reinstall_cupy())
    spec = importlib.util.find_spec("cupy")
    # Uninstalling can leave an empty folder, which Python takes for a package.
    if spec is None or spec.origin is None:
        raise CupyError("CuPy is not installed", _reinstall_cupy())
    preload_nvrtc(_cuda())
    # On Windows CuPy asks for a toolkit, which the kernels do not need.
    warnings.filterwarnings("ignore", "CUDA path could not be detected", module="cupy")


def cupy_cuda() -> ModuleType:
    """`cupy.cuda`, imported late so that the pack loads without it."""
    _prepare_import()
    try:
        import cupy.cuda

        cupy.cuda.nvrtc.getVersion()
    except Exception as error:  # A mismatched or half-installed CuPy fails in many ways.
        raise _diagnose(error) from error
    return cupy.cuda
