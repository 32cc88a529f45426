"""Writing a file so that it is either whole or not there."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an absolute scratch path beside `path`. It takes `path`'s place only if the block succeeds."""
    # A link stays a link, and FFmpeg cannot take a folder such as "take:1" for a protocol.
    path = path.resolve()
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
