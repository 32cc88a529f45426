"""The pack's logger."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from contextvars import ContextVar

logger = logging.getLogger("comfyui_tacit")
decode_logger = logger.getChild("decode")
"""Says which route each decode takes."""

_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """This thread's, with those that `warn_once` keeps from the log."""
    warnings: list[str] = []
    token = _collected.set(warnings)
    try:
        yield warnings
    finally:
        _collected.reset(token)


def _collect(message: str) -> None:
    if (warnings := _collected.get()) is not None and message not in warnings:
        warnings.append(message)


def _log(message: str) -> None:
    # ComfyUI's console shows no logger names, so the prefix says who is speaking.
    logger.warning("[Tacit] %s", message)


_log_once = functools.cache(_log)
forget_warnings = _log_once.cache_clear


def warn(message: str) -> None:
    _collect(message)
    _log(message)


def warn_once(message: str) -> None:
    """Warn of a lasting cause, which would otherwise repeat on every run."""
    _collect(message)
    _log_once(message)
