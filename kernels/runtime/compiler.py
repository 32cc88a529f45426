"""CUDA source to machine code through CuPy's NVRTC, with a disk cache. None of this needs a GPU."""

import functools
import hashlib
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ...atomic import replacing
from ...environment import setting
from ...errors import RouteError
from ...log import warn_once
from .card import Card
from .cupy_import import cupy_cuda

SOURCE_FOLDER = Path(__file__).parents[1] / "cuda"
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Variant:
    """One compilation of `cuda/<file or name>.cu`, whose entry point is called `name`."""

    name: str
    architecture: str
    defines: tuple[tuple[str, int], ...]
    generated_headers: tuple[tuple[str, str], ...] = ()
    shared_bytes: int = 0
    file: str | None = None

    @property
    def is_ptx(self) -> bool:
        """Whether the driver, and not NVRTC, turns it into machine code."""
        return self.architecture.startswith("compute_")

    @property
    def options(self) -> list[str]:
        defines = (f"-D{name}={value}" for name, value in self.defines)
        report = [] if self.is_ptx else ["--ptxas-options=-v"]
        return [f"-arch={self.architecture}", "-std=c++17", f"-DENTRY={self.name}", *report, *defines]

    @property
    def source(self) -> str:
        return (SOURCE_FOLDER / f"{self.file or self.name}.cu").read_text(encoding="utf-8")

    @property
    def headers(self) -> dict[str, str]:
        shipped = {path.name: path.read_text(encoding="utf-8") for path in sorted(SOURCE_FOLDER.glob("*.cuh"))}
        return shipped | dict(self.generated_headers)


def architecture_for(card: Card) -> str:
    """The card's own machine code where NVRTC knows it, else the newest PTX that its driver can translate."""
    if card.is_zluda:
        # Its capability is invented, and every NVRTC from 11 to 13 knows this one.
        return "compute_75"
    nvrtc = cupy_cuda().nvrtc
    major, minor = card.real_capability or card.capability
    own, known = 10 * major + minor, nvrtc.getSupportedArchs()
    if own in known:
        return f"sm_{own}"
    if own < min(known):
        raise RouteError(
            f"NVRTC {nvrtc.getVersion()[0]} no longer compiles for {card.name}. "
            "Install a CUDA 12 build of torch, then run install.py again"
        )
    return f"compute_{max(older for older in known if older < own)}"


def run_nvrtc(variant: Variant) -> tuple[bytes, str]:
    """Compile with no cache. Returns the cubin or PTX, and the compiler's report."""
    nvrtc = cupy_cuda().nvrtc
    headers = {name.encode(): text.encode() for name, text in variant.headers.items()}
    program = nvrtc.createProgram(variant.source, f"{variant.name}.cu", list(headers.values()), list(headers))
    try:
        nvrtc.compileProgram(program, variant.options)
        code = nvrtc.getPTX(program) if variant.is_ptx else nvrtc.getCUBIN(program)
        return code, nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        version = ".".join(map(str, nvrtc.getVersion()))
        raise RouteError(
            f"NVRTC {version} could not compile {variant.name} for {variant.architecture}: "
            f"{nvrtc.getProgramLog(program).strip() or error}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)


def cache_folder() -> Path:
    if chosen := setting("TACIT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    system_cache = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(system_cache or os.path.expanduser("~/.cache")) / "comfyui-tacit" / "kernels"


def cache_path(variant: Variant) -> Path:
    key = repr((variant.source, variant.headers, variant.options, cupy_cuda().nvrtc.getVersion()))
    return cache_folder() / f"{variant.name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"


def _read_cached(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    # The driver trusts a cubin's own length fields, so a damaged one must never reach it.
    digest, cubin = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def _write_cached(path: Path, cubin: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, expendable=True) as scratch:
            scratch.write_bytes(hashlib.sha256(cubin).digest() + cubin)
    except OSError as error:
        warn_once(
            f"Cannot write to the kernel cache {path.parent} ({error.strerror}), so kernels compile at every start. "
            "Set TACIT_CACHE_DIR to a writable folder."
        )


@functools.cache
def cubin_of(variant: Variant) -> bytes:
    path = cache_path(variant)
    cubin = _read_cached(path)
    if cubin is None:
        cubin, _ = run_nvrtc(variant)
        _write_cached(path, cubin)
    return cubin


def compile_all(variants: Iterable[Variant]) -> None:
    """Fill the cache, on several cores."""
    cupy_cuda()
    with ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="tacit-nvrtc") as pool:
        list(pool.map(cubin_of, set(variants)))
