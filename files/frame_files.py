"""Writes frames as they arrive: to a video, one tensor, or a folder of PNGs. A failed run changes nothing."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import torch
import torch.nn.functional as F

from ..atomic import check_writable, replacing
from ..errors import InputError
from .soundtrack import Soundtrack
from .writing.formats import CONTAINERS, VideoSettings
from .writing.pngs import png_name, write_pngs

Chunks = Iterable[torch.Tensor]
"""(f, H, W, C) fp32 in 0..1, on any device."""

MIN_FPS, MAX_FPS = Fraction(1, 100), 1000

_TENSOR, _PNG = "safetensors", "png"
FILE_SUFFIXES = tuple(f".{kind}" for kind in (*CONTAINERS, _TENSOR))


def _enlargement(channels: int) -> int:
    """Some VAEs give 3 r^2 channels, which are the colours of r x r pixels."""
    side = math.isqrt(channels // 3)
    return side if channels == 3 * side**2 else 1


def picture_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """What frames of this shape have in a picture or a video."""
    *counts, height, width, channels = shape
    side = _enlargement(channels)
    return *counts, height * side, width * side, channels // side**2


def check_channels(channels: int) -> None:
    if channels not in (1, 3, 4):
        raise InputError(f"This VAE gives {channels} channels, which no picture holds. Write a .safetensors file.")


def as_pictures(chunk: torch.Tensor) -> torch.Tensor:
    side = _enlargement(chunk.shape[-1])
    return chunk if side == 1 else F.pixel_shuffle(chunk.movedim(-1, -3), side).movedim(-3, -1)


@dataclass(frozen=True)
class Destination:
    """A file; or with `png_stem`, a folder for `<png_stem>_00000.png` onwards."""

    path: Path
    png_stem: str | None = None
    video: VideoSettings = field(default_factory=VideoSettings)

    def __str__(self) -> str:
        return str(self.path if self.png_stem is None else self.path / f"{self.png_stem}_*.png")

    @property
    def _kind(self) -> str:
        return self.path.suffix.lower()[1:] if self.png_stem is None else _PNG

    @property
    def holds_floats(self) -> bool:
        return self._kind == _TENSOR

    @property
    def last_file(self) -> Path:
        """Once it is there, all is."""
        return self.path if self.png_stem is None else self.path / png_name(self.png_stem, 0)

    def check_settings(self) -> None:
        if self._kind in CONTAINERS:
            self.video.check(self._kind)
        elif self.video != VideoSettings():
            raise InputError(f"A codec, a crf and a bit depth are for videos, not for {self._kind}. Leave them out.")

    def check(self, shape: tuple[int, ...]) -> None:
        """Refuse now what could not be written after the decode. `shape` is (B, F, H, W, C)."""
        *_, height, width, channels = picture_shape(shape)
        self.check_settings()
        if not self.holds_floats:
            check_channels(channels)
        if self._kind in CONTAINERS:
            self.video.check_size(self._kind, width, height)
        if self.png_stem is None and self.path.exists() and not self.path.is_file():
            other = "a folder" if self.path.is_dir() else "a pipe or a device"
            raise InputError(f"Cannot write {self.path}: {other} has that name. Choose another.")
        check_writable(self.last_file.parent, "Choose another output.")

    def write(
        self,
        chunks: Chunks,
        shape: tuple[int, ...],
        fps: Fraction,
        sound: Soundtrack | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """Only MP4, WebM and MOV hold `sound` and `tags`."""
        if not self.holds_floats:
            chunks, shape = map(as_pictures, chunks), picture_shape(shape)
        if self.png_stem is not None:
            write_pngs(self.path, self.png_stem, chunks)
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as scratch:
            if self.holds_floats:
                _write_tensor(scratch, chunks, shape)
            else:
                from .writing.video import write_video  # Late, so that the nodes load without PyAV.

                write_video(scratch, self._kind, self.video, chunks, shape, fps, sound, tags or {})


def _write_tensor(path: Path, chunks: Chunks, shape: tuple[int, ...]) -> None:
    # The safetensors library wants the whole tensor in memory; the format itself can be streamed.
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, math.prod(shape) * 4]}
    header = json.dumps({"frames": entry}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for chunk in chunks:
            file.write(chunk.cpu().contiguous().numpy().astype("<f4", copy=False).data)
