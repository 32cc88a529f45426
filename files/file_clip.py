"""Frames that stay in their files until they are asked for."""

import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch
from tqdm import tqdm

from ..errors import InputError

Item = TypeVar("Item")
Frames = Generator[torch.Tensor, None, None]
"""Each is (H, W, 3 or 4), as uint8 or as float32 in 0..1."""

# Opening the file again decodes from the last key frame, which may be this far back.
_LONGEST_SKIP = 250


@dataclass
class FileClip:
    """It is quickest to read in order. Its files are open from the first frame that is read until `close`."""

    label: str
    """What a message calls it."""
    shape: tuple[int, ...]
    """(F, H, W, C)"""
    frames_from: Callable[[int], Frames]
    remarks: Sequence[str] = ()
    """What the user should know about how it is read."""
    device = torch.device("cpu")
    _reader: Frames | None = field(default=None, init=False)
    _next: int = field(default=0, init=False)

    def __getitem__(self, frame: int) -> torch.Tensor:
        if self._reader is None or not 0 <= frame - self._next <= _LONGEST_SKIP:
            self.close()
            self._reader, self._next = self.frames_from(frame), frame
        picture, self._next = next(itertools.islice(self._reader, frame - self._next, None), None), frame + 1
        if picture is None or picture.shape != self.shape[1:]:
            raise InputError(f"{self.label} changed while it was being read. Try again once it is finished.")
        return picture

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = None

    def whole(self) -> torch.Tensor:
        """(F, H, W, C) float32 in 0..1."""
        frames = torch.empty(self.shape)
        for index, target in enumerate(frames):
            picture = self[index]
            target.copy_(picture / 255 if picture.dtype == torch.uint8 else picture)
        self.close()
        return frames


def checking(path: Path, items: Iterable[Item], unit: str) -> Iterable[Item]:
    """A check that takes long shows a bar meanwhile, but only in a terminal."""
    return tqdm(items, f"Checking {path.name}", unit=unit, delay=2, leave=False, disable=None)


def size_text(shape: Sequence[int]) -> str:
    """Of a picture or a clip, with its channels last."""
    return f"{shape[-2]}x{shape[-3]}"
