"""Writes a clip as numbered PNGs, all of them or none."""

import contextlib
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from ...atomic import remove_abandoned, scratch_in
from ...errors import TacitError
from ...log import warn
from .background import usable_cores, write_in_background
from .planes import converted, packed_bytes


def png_name(stem: str, index: int) -> str:
    return f"{stem}_{index:05}.png"


def _move_all_or_none(names: list[str], new: Path, folder: Path) -> None:
    """The first frame leaves first and arrives last. So wherever it is, a whole clip is, even after a kill."""
    earlier = folder / f".earlier-{uuid.uuid4().hex}"
    try:
        for name in names:
            if (folder / name).is_file():
                with contextlib.suppress(OSError):
                    shutil.copymode(folder / name, new / name)
                earlier.mkdir(exist_ok=True)
                (folder / name).replace(earlier / name)
        for name in reversed(names):
            (new / name).replace(folder / name)
    except BaseException:
        try:
            for name in reversed(names):
                if os.path.lexists(earlier / name):
                    (earlier / name).replace(folder / name)
                elif not (new / name).exists():
                    (folder / name).unlink()
        except OSError as error:
            raise TacitError(
                f"Cannot restore the earlier clip ({error}). Move its frames back from {earlier}."
            ) from error
        shutil.rmtree(earlier, ignore_errors=True)
        raise
    shutil.rmtree(earlier, ignore_errors=True)


def write_pngs(folder: Path, stem: str, chunks: Iterable[torch.Tensor]) -> None:
    from PIL import Image

    def save(index: int, planes: list[np.ndarray]) -> None:
        # Decoded frames repeat no patterns, so looking for those doubles the time and saves nothing.
        Image.fromarray(planes[0]).save(scratch / png_name(stem, index), compress_level=4, compress_type=zlib.Z_RLE)

    remove_abandoned(folder)
    # Not tempfile's: on Windows, files that leave such a folder stay closed to other users.
    scratch = scratch_in(folder)
    scratch.mkdir(parents=True)
    try:
        write_in_background(converted(chunks, packed_bytes), save, usable_cores())
        names = sorted(os.listdir(scratch))
        _move_all_or_none(names, scratch, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    # The end of an earlier, longer clip of this name would otherwise pass for part of this one.
    numbered = re.compile(re.escape(stem) + r"_\d{5,}\.png")
    if leftovers := set(filter(numbered.fullmatch, os.listdir(folder))).difference(names):
        warn(f"{folder} also holds {len(leftovers)} frames of an earlier clip, from {min(leftovers)} on.")
