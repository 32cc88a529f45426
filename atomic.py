"""Writing a file so that it is either whole or not there."""

import contextlib
import os
import re
import shutil
import socket
import sys
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

from .errors import InputError, TacitError

_SCRATCH = re.compile(r"\.(?P<machine>[0-9a-f]{8})-(?P<process>\d{1,9})-[0-9a-f]{12}\.partial")
_NAMES_LISTED_PER_WRITE = 500
_writes_until_listing: dict[Path, int] = {}


def _machine() -> str:
    """A folder may be shared, and a process's number means nothing on another machine or in another container."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        name += os.readlink("/proc/self/ns/pid") if sys.platform == "linux" else ""
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def scratch_in(folder: Path) -> Path:
    """A new name for a file or a folder. It says which process is writing, so `remove_abandoned` can tell."""
    # Not tempfile: on Windows it answers a refusal by trying other names, two billion times.
    return folder / f".{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:12]}.partial"


def _is_abandoned(name: str) -> bool:
    match = _SCRATCH.fullmatch(name)
    if not match or match["machine"] != _machine():
        return False
    import psutil  # Late, since the doctor must start without it.

    return not psutil.pid_exists(int(match["process"]))


def remove_abandoned(folder: Path) -> bool:
    """Remove what killed runs were writing in `folder`. Of two callers at once, only one is told of each file."""
    removed = False
    with contextlib.suppress(OSError):
        names = os.listdir(folder)
        if pause := len(names) // _NAMES_LISTED_PER_WRITE:
            _writes_until_listing[folder] = pause
        for name in filter(_is_abandoned, names):
            with contextlib.suppress(OSError):
                (shutil.rmtree if (folder / name).is_dir() else os.unlink)(folder / name)
                removed = True
    return removed


def remove_abandoned_at_times(folder: Path) -> None:
    """Listing a data set's folder for each of its files would take the square of their number."""
    if pause := _writes_until_listing.pop(folder, 0):
        _writes_until_listing[folder] = pause - 1
    else:
        remove_abandoned(folder)


def probe_for_writing(folder: Path) -> None:
    """Raise OSError if it takes no new file. One that is still to be made is judged by the nearest above it."""
    probe = scratch_in(next((path for path in (folder, *folder.absolute().parents) if path.exists()), folder))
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
    except OSError:  # A virus scanner may hold the new file too, but lets it be read.
        try:
            shutil.copyfile(finished, kept)
        except OSError:
            with contextlib.suppress(OSError):
                kept.unlink()
            return TacitError(
                f"Cannot replace {path} ({error.strerror}), so the finished file is {finished}. Rename it now, since "
                "the next run into that folder would remove it."
            )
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
    if not expendable:
        remove_abandoned_at_times(path.parent)
    scratch = scratch_in(path.parent)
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
