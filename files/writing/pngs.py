"""Writes a clip as numbered PNGs, all of them or none."""

import contextlib
import itertools
import os
import shutil
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from ...atomic import remove_abandoned_at_times, scratch_in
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
                if not (new / name).exists():
                    (folder / name).replace(new / name)
                if os.path.lexists(earlier / name):
                    (earlier / name).replace(folder / name)
        except OSError as error:
            raise TacitError(
                f"Cannot restore the earlier clip ({error}). Move its frames back from {earlier}."
            ) from error
        shutil.rmtree(earlier, ignore_errors=True)
        raise
    shutil.rmtree(earlier, ignore_errors=True)


def _keep_aside(finished: Path, stem: str, error: Exception) -> TacitError:
    """Windows refuses to move a picture that a viewer has open."""
    with contextlib.suppress(OSError):
        finished = finished.rename(finished.with_name(f"{stem}-{uuid.uuid4().hex[:8]}"))
    return TacitError(
        f"The finished frames cannot take their places, so they are in {finished}. Close any program that has a "
        f"picture open there, and move them before the next run. The cause: {error}"
    )


def write_pngs(folder: Path, stem: str, chunks: Iterable[torch.Tensor]) -> None:
    from PIL import Image

    def save(index: int, planes: list[np.ndarray]) -> None:
        # Decoded frames repeat no patterns, so looking for those doubles the time and saves nothing.
        Image.fromarray(planes[0]).save(scratch / png_name(stem, index), compress_level=4, compress_type=zlib.Z_RLE)

    remove_abandoned_at_times(folder)
    # Not tempfile's: on Windows, files that leave such a folder stay closed to other users.
    scratch = scratch_in(folder)
    scratch.mkdir(parents=True)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        write_in_background(converted(chunks, packed_bytes), save, usable_cores())
        names = sorted(os.listdir(scratch))
        try:
            _move_all_or_none(names, scratch, folder)
        except (OSError, TacitError) as error:
            cleanup.pop_all()
            raise _keep_aside(scratch, stem, error) from error
    # The end of an earlier, longer clip of this name would otherwise pass for part of this one.
    later = (folder / png_name(stem, index) for index in itertools.count(len(names)))
    if leftovers := list(itertools.takewhile(Path.exists, later)):
        warn(f"{folder} also holds {len(leftovers)} frames of an earlier clip, from {leftovers[0].name} on.")
