"""Numbers new files as ComfyUI's save nodes do, without taking a name that another run is still writing."""

import contextlib
import itertools
import os
import re
import shutil
import time
from pathlib import Path

from ..atomic import remove_abandoned, scratch_in
from .folders import Folders

_TIME_FIELDS = {"year": "%Y", "month": "%m", "day": "%d", "hour": "%H", "minute": "%M", "second": "%S"}


def _remove_abandoned_claims(folder: Path) -> None:
    for claim in folder.glob(".*.claim"):
        # Only the run that removes the owner's file goes on, so none removes a claim that was made anew meanwhile.
        if remove_abandoned(claim):
            with contextlib.suppress(OSError):
                claim.rmdir()


class OutputNames:
    """A file appears only once it is whole. Until then a hidden folder claims its name, and says for which run."""

    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._claims: list[Path] = []

    def new_paths(self, prefix: str, suffix: str, count: int = 1) -> list[Path]:
        for field, code in _TIME_FIELDS.items():
            prefix = prefix.replace(f"%{field}%", time.strftime(code))
        start = self._folders.output_path(prefix)
        remove_abandoned(start.parent)
        _remove_abandoned_claims(start.parent)
        stem = re.escape(start.name).replace("%batch_num%", r"\d+")
        matches = (re.match(rf"\.?{stem}_(\d+)[_.]", path.name, re.IGNORECASE) for path in start.parent.iterdir())
        numbers = itertools.count(1 + max((int(match[1]) for match in matches if match), default=0))

        def new_path(name: str) -> Path:
            return next(filter(self._claim, (start.with_name(f"{name}_{number:05}_{suffix}") for number in numbers)))

        return [new_path(start.name.replace("%batch_num%", str(index))) for index in range(count)]

    def _claim(self, path: Path) -> bool:
        claim = path.with_name(f".{path.name}.claim")
        try:
            claim.mkdir()
        except FileExistsError:
            return False
        self._claims.append(claim)
        scratch_in(claim).touch()
        # Another run may have finished it since the folder was listed.
        return not os.path.lexists(path)

    def release(self) -> None:
        while self._claims:
            shutil.rmtree(self._claims.pop(), ignore_errors=True)
