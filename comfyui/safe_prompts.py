"""TACIT_SAFE_GEMM=1: every prompt runs inside `safe_gemm()`, whatever its nodes."""

import functools
from typing import Any

from ..environment import setting
from ..kernels.safe_gemm.mode import safe_gemm
from ..log import logger, warn
from . import host

VARIABLE = "TACIT_SAFE_GEMM"
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def protect_if_asked() -> None:
    value = setting(VARIABLE).lower()
    if value in _OFF:
        return
    if value not in _ON:
        warn(f"{VARIABLE}={value} is ignored. Set it to 1 or 0.")
        return
    executor = host.prompt_executor_class()
    if executor is None:
        warn(f"{VARIABLE} has no effect, since ComfyUI's executor is not loaded. Use `with safe_gemm():` instead.")
        return
    execute = executor.execute

    @functools.wraps(execute)
    def execute_safely(*args: Any, **kwargs: Any) -> Any:
        with safe_gemm():
            return execute(*args, **kwargs)

    executor.execute = execute_safely
    logger.info("[Tacit] Safe GEMM protects every prompt, as %s asks.", VARIABLE)
