"""Encoding with a model that is defined on tiles of short parts of a clip. Each tile is a batch item to the engine."""

import itertools
from collections.abc import Sequence

import torch

from ..kernels.layout.frames import ceil_div
from .encode_job import EncodeJob
from .engine.model import Model
from .engine.pixel_frames import Clip
from .job import Progress
from .network.description import Description
from .network.steps import Mosaic
from .options import Options


def tile_spans(side: int, mosaic: Mosaic, scale: int) -> list[range]:
    """In latent pixels. The first overlaps take what does not divide evenly."""
    side, tile, overlap = side // scale, mosaic.tile // scale, mosaic.least_overlap // scale
    if side <= tile:
        return [range(side)]
    gaps = ceil_div(side - tile, tile - overlap)
    steps = ((side - tile + gap) // gaps for gap in range(gaps))
    return [range(start, start + tile) for start in itertools.accumulate(steps, initial=0)]


class _Part:
    """Its frames stay at hand while one tile after another reads them, so that a file is read once."""

    def __init__(self, clip: Clip, start: int, at_hand: dict[tuple[Clip, int], torch.Tensor]) -> None:
        self.clip, self._start, self._at_hand = clip, start, at_hand

    def frame(self, index: int) -> torch.Tensor:
        key = self.clip, min(self._start + index, self.clip.shape[0] - 1)
        if key not in self._at_hand:
            if (self.clip, self._start) not in self._at_hand:
                self._at_hand.clear()
            self._at_hand[key] = self.clip[key[1]]
        return self._at_hand[key]


class _Tile:
    def __init__(self, part: _Part, frames: int, rows: range, columns: range, scale: int) -> None:
        self._part, self._place = part, tuple(slice(span.start * scale, span.stop * scale) for span in (rows, columns))
        self.shape = frames, len(rows) * scale, len(columns) * scale, part.clip.shape[3]
        self.device = part.clip.device

    def __getitem__(self, frame: int) -> torch.Tensor:
        return self._part.frame(frame)[self._place]


def _fade_in(tile: torch.Tensor, before: torch.Tensor, overlap: int, axis: int) -> None:
    """From the end of the tile before it."""
    share = 1 - torch.arange(overlap, dtype=tile.dtype, device=tile.device) / overlap
    start, end = tile.movedim(axis, -1)[..., :overlap], before.movedim(axis, -1)[..., -overlap:]
    start.lerp_(end, share)


class MosaicJob(EncodeJob):
    def __init__(self, model: Model, clips: Sequence[Clip], options: Options, unit_range: bool = True) -> None:
        assert model.description.mosaic
        self._mosaic = model.description.mosaic
        super().__init__(model, clips, options, unit_range)
        frames, height, width, _ = self._fitted[0].shape
        self.frame_count, self._size_text = len(clips) * frames, f"{width}x{height}"

    def _engine_clips(self, description: Description) -> Sequence[Clip]:
        (frames, *sides, _), scale = self._fitted[0].shape, description.scale
        at_hand: dict[tuple[Clip, int], torch.Tensor] = {}
        length = self._mosaic.part_frames if frames > 1 else 1
        rows, columns = (tile_spans(side, self._mosaic, scale) for side in sides)
        self._spans, self._parts = (rows, columns), ceil_div(frames, length)
        parts = [_Part(clip, start, at_hand) for clip in self._fitted for start in range(0, frames, length)]
        return [_Tile(part, length, y, x, scale) for part, y, x in itertools.product(parts, rows, columns)]

    @property
    def _dropped_latents(self) -> int:
        return self._mosaic.dropped_latents * (self.shape[1] > 1)

    def _frames_wanted(self, item: int) -> int:
        is_in_last_part = (item // (len(self._spans[0]) * len(self._spans[1])) + 1) % self._parts == 0
        return super()._frames_wanted(item) - self._dropped_latents * is_in_last_part

    def latent(
        self, output_device: torch.device, dtype: torch.dtype = torch.float32, progress: Progress | None = None
    ) -> torch.Tensor:
        (rows, columns), frames = self._spans, self._parts * self.shape[1] - self._dropped_latents
        tiles = (
            super().latent(output_device, progress=progress).unflatten(0, (-1, self._parts, len(rows), len(columns)))
        )
        # Rows and columns of tiles, each (B, C, T, h, w).
        tiles = tiles.permute(2, 3, 0, 4, 1, 5, 6, 7).flatten(4, 5)[:, :, :, :, :frames]
        latent = tiles.new_empty((*tiles.shape[2:5], rows[-1].stop, columns[-1].stop), dtype=dtype)
        # Each tile fades in from its neighbours as they were before any blending, and later ones cover its end.
        for (row, y), (column, x) in itertools.product(enumerate(rows), enumerate(columns)):
            tile = tiles[row, column].clone()
            if row:
                _fade_in(tile, tiles[row - 1, column], rows[row - 1].stop - y.start, axis=-2)
            if column:
                _fade_in(tile, tiles[row, column - 1], columns[column - 1].stop - x.start, axis=-1)
            latent[..., y.start : y.stop, x.start : x.stop] = tile
        return latent
