"""Breaks cuBLAS for real: a preloaded library in which every product returns CUBLAS_STATUS_NOT_SUPPORTED."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from ...errors import TacitError

_ENTRY_POINTS = [
    *(f"cublas{kind}{name}" for kind in "SD" for name in ("gemm_v2", "gemv_v2", "dot_v2")),
    *(f"cublas{kind}gemm{name}" for kind in "SDH" for name in ("Batched", "StridedBatched")),
    *(
        f"cublas{name}Ex"
        for name in ("Sgemm", "Gemm", "GemmBatched", "GemmStridedBatched", "GemmGroupedBatched", "Dot")
    ),
    *("cublasHgemm", "cublasLtMatmul", "cublasLtMatmulAlgoGetHeuristic"),
]
_STATUS_NOT_SUPPORTED = 15


def can_break_cublas() -> bool:
    return sys.platform == "linux" and shutil.which("gcc") is not None


def environment_with_broken_cublas(folder: Path) -> dict[str, str]:
    """For a child process. The library is built in `folder`."""
    source, library = folder / "broken.c", folder / "broken.so"
    source.write_text("".join(f"int {name}() {{ return {_STATUS_NOT_SUPPORTED}; }}\n" for name in _ENTRY_POINTS))
    gcc = subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], capture_output=True, errors="replace")
    if gcc.returncode:
        raise TacitError(f"gcc cannot build the library that breaks cuBLAS: {' '.join(gcc.stderr.split())}")
    return os.environ | {"LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()}
