"""The pack's logger."""

import functools
import logging

logger = logging.getLogger("comfyui_tacit")
decode_logger = logger.getChild("decode")
"""Says which route each decode takes."""


def warn(message: str) -> None:
    # ComfyUI's console shows no logger names, so the prefix says who is speaking.
    logger.warning("[Tacit] %s", message)


@functools.cache
def warn_once(message: str) -> None:
    """Warn of a lasting cause, which would otherwise repeat on every run."""
    warn(message)
