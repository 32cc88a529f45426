"""File names that come from a workflow, and so from anyone."""

import os
import re
from datetime import datetime
from pathlib import PureWindowsPath

_IS_WINDOWS = os.name == "nt"
_ILLEGAL_ON_WINDOWS = re.compile(r'[<>:"|?*\x00-\x1f]')
_DATE_FIELDS = {"d": "day", "M": "month", "h": "hour", "m": "minute", "s": "second"}


def with_dates(prefix: str) -> str:
    """Fill in each %date:yyyy-MM-dd%, as the browser does for ComfyUI's own save nodes."""
    now = datetime.now()

    def field(match: re.Match[str]) -> str:
        if match[0][0] == "y":
            return str(now.year)[-len(match[0]) :]
        return str(getattr(now, _DATE_FIELDS[match[0][0]])).zfill(len(match[0]))

    return re.sub(r"%date:([^%]*)%", lambda match: re.sub(r"yyyy|yy|([dMhms])\1?", field, match[1]), prefix)


def leaves_its_folder(name: str) -> bool:
    """Whether `name`, joined to a folder, could point outside it on any system."""
    path = PureWindowsPath(name)  # It splits at both kinds of slash, and knows drives.
    return bool(path.anchor) or any(part.rstrip(" ") == ".." for part in path.parts)


def with_legal_characters(name: str) -> str:
    return _ILLEGAL_ON_WINDOWS.sub("_", name) if _IS_WINDOWS else name


def path_fault(prefix: str) -> str | None:
    """Why `prefix` cannot start the name of a file in the output folder, even with legal characters."""
    if leaves_its_folder(prefix):
        return f"{prefix!r} points outside the output folder. Use a relative name, such as video/clip."
    parts = PureWindowsPath(prefix).parts
    # File systems allow 255 bytes, and a number and a suffix are still to come.
    if not parts or "\0" in prefix or any(len(part.encode(errors="replace")) > 230 for part in parts):
        return f"{prefix[:80]!r} cannot name a file. Use a short name, such as video/clip."
    return None


def prefix_fault(prefix: str) -> str | None:
    """Why `prefix`, as it is written, cannot start the name of a file in the output folder."""
    if fault := path_fault(prefix):
        return fault
    if _IS_WINDOWS and (illegal := _ILLEGAL_ON_WINDOWS.search(prefix)):
        return f'{prefix[:80]!r} holds {illegal[0]!r}, which Windows allows in no file name. Leave out <>:"|?*.'
    return None
