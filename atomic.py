"""Writing a file so that it is either whole or not there."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path

from .errors import InputError


def _scratch_in(folder: Path) -> Path:
    # Not tempfile: on Windows it answers a refusal by trying other names, two billion times.
    return folder / f".{uuid.uuid4().hex}.partial"


def check_writable(folder: Path, fix: str) -> None:
    """Refuse a folder that takes no new file. One that is still to be made is judged by the nearest above it."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    probe = _scratch_in(existing)
    try:
        probe.touch()
    except OSError as error:
        raise InputError(f"Cannot write in {existing}: {error.strerror}. {fix}") from error
    probe.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an absolute scratch path beside `path`. It takes `path`'s place only if the block succeeds."""
    # A link stays a link, and FFmpeg cannot take a folder such as "take:1" for a protocol.
    path = path.resolve()
    scratch = _scratch_in(path.parent)
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
