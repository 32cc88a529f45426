"""What the text of a CUDA error says. It needs no torch, so the doctor can use it anywhere."""

import re

from ...errors import first_line

# After these, every CUDA call in the process fails.
_DEAD_CONTEXT = (
    "illegal memory access", "illegal address", "illegal instruction", "misaligned address", "launch failure",
    "launch failed", "launch timed out", "launch timeout", "device-side assert",
)  # fmt: skip
_CUDNN_FAULTS = ("cudnn", "miopen", "unable to find an engine")
_BLAS_FAULT = re.compile(
    r"(cu|hip|roc)blas(lt)?_status_\w+|hipblaslt on an? unsupported architecture"
    r"|no kernel image|invalid device function|named symbol not found",
    re.IGNORECASE,
)


def killed_the_context(error: BaseException) -> bool:
    # The driver spells its errors with underscores, and torch with spaces. torch's later lines are general advice.
    words = first_line(error).lower().replace("_", " ")
    return any(symptom in words for symptom in _DEAD_CONTEXT)


def is_cudnn_fault(error: BaseException) -> bool:
    return any(fault in str(error).lower() for fault in _CUDNN_FAULTS)


def blas_fault_in(error: BaseException) -> str | None:
    """Such as CUBLAS_STATUS_NOT_SUPPORTED. None for any error that is not the library's, such as a wrong shape."""
    match = _BLAS_FAULT.search(str(error))
    return match[0] if match else None
