"""Checks of what turns source into kernels: CuPy, NVRTC and the disk cache."""

import sys
from collections.abc import Iterator
from types import ModuleType

from .. import environment
from ..atomic import probe_for_writing
from ..kernels.runtime.compiler import cache_folder
from ..kernels.runtime.cupy_import import CupyError, NvrtcError, cupy_cuda, reinstall_nvrtc
from .finding import Finding


def _cupy_is_sound() -> Finding:
    names = [f"{name} {environment.version_of(name)}" for name in environment.installed_cupys()]
    return Finding("CuPy", "ok", names[0] if names else str(sys.modules["cupy"].__version__))


def _compile_nothing(nvrtc: ModuleType) -> None:
    """NVRTC loads without its library of built-ins, and misses it only when it compiles."""
    program = nvrtc.createProgram('extern "C" __global__ void nothing() {}', "nothing.cu", [], [])
    try:
        nvrtc.compileProgram(program, [])
    except nvrtc.NVRTCError as error:
        words = " ".join(nvrtc.getProgramLog(program).split()) or error
        raise NvrtcError(f"NVRTC cannot compile an empty kernel ({words})", reinstall_nvrtc()) from error
    finally:
        nvrtc.destroyProgram(program)


def check_compiler() -> Iterator[Finding]:
    try:
        nvrtc = cupy_cuda().nvrtc
        _compile_nothing(nvrtc)
    except NvrtcError as error:
        yield Finding("NVRTC", "fault", error.cause, f"{error.fix}.")
    except CupyError as error:
        yield Finding("CuPy", "fault", error.cause, f"{error.fix}.")
    else:
        yield _cupy_is_sound()
        yield Finding("NVRTC", "ok", "{}.{}, and it compiles".format(*nvrtc.getVersion()))


def check_cache() -> Finding:
    folder = cache_folder().absolute()
    try:
        probe_for_writing(folder)
        sizes = [path.stat().st_size for path in folder.glob("*.bin")]
    except OSError as error:
        detail = f"cannot write to {folder} ({error.strerror}), so kernels compile at every start"
        return Finding("Kernel cache", "fault", detail, "Set TACIT_CACHE_DIR to a writable folder.")
    return Finding("Kernel cache", "ok", f"{len(sizes)} compiled, {sum(sizes) / 2**20:.1f} MiB in {folder}")
