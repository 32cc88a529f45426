"""Writing a file so that it is either whole or not there."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from .errors import InputError, TacitError


def _scratch_in(folder: Path) -> Path:
    # Not tempfile: on Windows it answers a refusal by trying other names, two billion times.
    return folder / f".{uuid.uuid4().hex}.partial"


def probe_for_writing(folder: Path) -> None:
    """Raise OSError if it takes no new file. One that is still to be made is judged by the nearest above it."""
    probe = _scratch_in(next((path for path in (folder, *folder.absolute().parents) if path.exists()), folder))
    probe.touch()
    probe.unlink()


def check_writable(folder: Path, fix: str) -> None:
    try:
        probe_for_writing(folder)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. {fix}") from error


def _keep_beside(finished: Path, path: Path, error: OSError) -> TacitError:
    """Windows refuses to replace a file that a player has open."""
    kept = path.with_stem(f"{path.stem}-{uuid.uuid4().hex[:8]}")
    try:
        finished.rename(kept)
    except OSError:
        kept = finished
    return TacitError(
        f"Cannot replace {path} ({error.strerror}), so the finished file is {kept}. Close any program that has either "
        "of them open, and rename it."
    )


@contextlib.contextmanager
def replacing(path: Path, expendable: bool = False) -> Iterator[Path]:
    """Yield an absolute scratch path beside `path`. It takes `path`'s place only if the block succeeds.

    If that place is refused, the new file is kept under another name, unless it is `expendable`.
    """
    # A link stays a link, and FFmpeg cannot take a folder such as "take:1" for a protocol.
    path = path.resolve()
    scratch = _scratch_in(path.parent)
    try:
        yield scratch
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise
    with contextlib.suppress(OSError):  # There may be no earlier file, or no modes on this disk.
        shutil.copymode(path, scratch)
    try:
        scratch.replace(path)
    except OSError as error:
        if not expendable and scratch.exists():
            raise _keep_beside(scratch, path, error) from error
        scratch.unlink(missing_ok=True)
        raise
