"""Checks of torch's matrix products on one card."""

import ctypes
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from ..kernels.gemm.failures import failed
from ..kernels.runtime.card import Card
from ..kernels.runtime.cuda_errors import blas_fault_in
from ..kernels.safe_gemm.cublas_check import CALLS, dtypes_on, gives_known_answer
from ..vae.devices import dtype_name
from . import advice
from .finding import Finding

_WRONG = "a wrong answer, and no error"
_WINDOWS_NAMES = [f"cublas{part}64_{major}.dll" for part in ("", "Lt") for major in (11, 12, 13)]
_LONGEST_WINDOWS_PATH = 32768


def _loaded_libraries() -> list[str]:
    """The files of cuBLAS and cuBLASLt in this process."""
    if sys.platform == "win32":
        kernel32, path = ctypes.WinDLL("kernel32"), ctypes.create_unicode_buffer(_LONGEST_WINDOWS_PATH)
        kernel32.GetModuleHandleW.restype = ctypes.c_void_p
        handles = filter(None, map(kernel32.GetModuleHandleW, _WINDOWS_NAMES))
        return [path.value for each in handles if kernel32.GetModuleFileNameW(ctypes.c_void_p(each), path, len(path))]
    try:
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return []
    return sorted({line[line.index("/") :] for line in lines if "/libcublas" in line})


def _symptom(call: str, device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        return None if gives_known_answer(call, device, dtype) else _WRONG
    except RuntimeError as error:
        if advice.fix_for_passing_fault(error) or not blas_fault_in(error):
            raise
        return blas_fault_in(error)


def _cure(card: Card, calls: set[str], libraries: list[str]) -> str:
    if card.is_zluda:
        return advice.ZLUDA
    if calls == {"with a bias"}:
        return "Only cuBLASLt fails. Set DISABLE_ADDMM_CUDA_LT=1 before starting ComfyUI."
    mixed = len({Path(file).parent for file in libraries}) > 1
    return (
        "cuBLAS and cuBLASLt come from different installs. " * mixed
        + f"Take other CUDA installs out of PATH and LD_LIBRARY_PATH. Or: {advice.install_torch('afresh')}"
    )


def check_cublas(device: torch.device, card: Card) -> Finding:
    broken: dict[str, dict[torch.dtype, list[str]]] = defaultdict(lambda: defaultdict(list))
    for dtype in dtypes_on(device):
        for call in CALLS:
            if symptom := _symptom(call, device, dtype):
                broken[symptom][dtype].append(call)
    if not broken:
        return Finding("cuBLAS", "ok", f"products run in {', '.join(map(dtype_name, dtypes_on(device)))}")

    def listed(dtype: torch.dtype, calls: list[str]) -> str:
        return f"{dtype_name(dtype)} ({'all' if len(calls) == len(CALLS) else ', '.join(calls)})"

    libraries = _loaded_libraries()
    lines = [f"{', '.join(map(listed, cases, cases.values()))}: {symptom}" for symptom, cases in broken.items()]
    failing_calls = {call for cases in broken.values() for calls in cases.values() for call in calls}
    if _WRONG in broken:
        meanwhile = "Until then, use the Safe GEMM nodes on route simt: route auto notices only errors."
    else:
        meanwhile = "Until then, set TACIT_SAFE_GEMM=1 or use the Safe GEMM nodes, which go around cuBLAS."
    detail = "\n".join([*lines, *(f"loaded: {file}" for file in libraries)])
    return Finding("cuBLAS", "fault", detail, f"{_cure(card, failing_calls, libraries)} {meanwhile}")


def list_reroutings(device: torch.device) -> Iterator[Finding]:
    """What has failed in this process, so only the node has anything to list."""
    lines = []
    for (kind, route), cause in list(failed.items()):
        if kind.device == device:
            traits = f" ({', '.join(kind.traits)})" if kind.traits else ""
            lines.append(f"{kind}{traits} skip route {route}, since {cause}")
    if lines:
        yield Finding("Safe GEMM", "note", "\n".join(lines))
