"""Brings an encoder's pictures to the device as it needs them, and tells which of them repeat."""

import itertools
from typing import Protocol

import torch

from ...kernels.conv.method import ConvRoute
from ...kernels.conv.pixel_patches import Patches
from ...kernels.conv.problem import Axis
from ..network.description import Description
from ..planner.section import Section
from .memory import pinned_like, plain_empty
from .running_stage import Region, Values
from .upload_stream import UploadStream

PINNED_PICTURES = 8
"""How far the host may run ahead of the card."""


class Clip(Protocol):
    """Pictures that need not all be in memory, such as a video file's. An (F, H, W, C) tensor is one too."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def device(self) -> torch.device: ...

    def __getitem__(self, frame: int, /) -> torch.Tensor:
        """In floating point or uint8. They are asked for in order, and again from an earlier one for each tile."""


Scaling = tuple[float, float] | tuple[torch.Tensor, torch.Tensor]
"""The gain and shift that bring pixels to an encoder's range: for all channels, or on the device for each."""


def _fill(target: torch.Tensor, picture: torch.Tensor) -> torch.Tensor:
    target.copy_(picture)
    return target.div_(255) if picture.dtype == torch.uint8 else target


class _Buffer:
    """It keeps its view, since tiles come in few shapes and the host is short of time."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._memory = self._view = memory
        self.free = torch.cuda.Event()

    def shaped(self, shape: torch.Size) -> torch.Tensor:
        if self._view.shape != shape:
            self._view = self._memory[: shape.numel()].view(shape)
        return self._view


class _Uploads:
    """A ring of pinned buffers and one on a card, which a second stream fills while the first computes."""

    def __init__(self, section: Section, device: torch.device) -> None:
        on_card = plain_empty((section.upload_buffers, section.upload_elements), torch.float32, device).unbind()
        self._stream, self._card_ring = UploadStream(device), itertools.cycle(map(_Buffer, on_card))
        self._host_ring = itertools.cycle(_Buffer(pinned_like(on_card[0])) for _ in range(PINNED_PICTURES))
        self._last: _Buffer | None = None

    def of(self, picture: torch.Tensor) -> torch.Tensor:
        """Call `used` once the work that reads it is queued."""
        pinned, self._last = next(self._host_ring), next(self._card_ring)
        pinned.free.synchronize()
        staged = self._last.shaped(picture.shape)
        self._stream.copy([(staged, _fill(pinned.shaped(picture.shape), picture))], pinned.free, self._last.free)
        return staged

    def used(self) -> None:
        assert self._last
        self._last.free.record(self._stream.computing)


class PixelFrames:
    """The engine's Source for one window of a clip."""

    def __init__(self, clip: Clip, encoder: Description, route: ConvRoute, section: Section, scaling: Scaling) -> None:
        self._clip, self._encoder, self._route, self._scaling = clip, encoder, route, scaling
        is_on_host = clip.device.type == "cpu"
        self._uploads = _Uploads(section, route.device) if is_on_host and route.device.type == "cuda" else None
        self._latest = -1, torch.empty(0)
        self._repeats: dict[int, bool] = {}
        if not is_on_host:
            # Later, each answer would wait for all the work that is queued.
            self._repeats = {frame: self.repeats("", frame) for frame in range(1, clip.shape[0])}

    def _picture(self, frame: int) -> torch.Tensor:
        if self._latest[0] != frame:
            self._latest = frame, self._clip[frame]
        return self._latest[1]

    def repeats(self, name: str, frame: int) -> bool:
        if frame not in self._repeats:
            before, picture = self._picture(frame - 1), self._picture(frame)
            # One row tells most pictures apart.
            middle = len(picture) // 2
            self._repeats[frame] = torch.equal(before[middle], picture[middle]) and torch.equal(before, picture)
        return self._repeats[frame]

    def _span(self, held: range, side: int) -> tuple[slice, Axis]:
        """Which pixels are needed along one axis, and how they become patches."""
        stride, margin = self._encoder.pixel_patch, self._encoder.pixel_taps // 2
        first = held.start * stride - margin
        start, stop = max(0, first), min(side, held.stop * stride + margin)
        return slice(start, stop), Axis(stop - start, len(held), stride + 2 * margin, stride, padding=start - first)

    def fetch(self, frame: int, values: Values, held: Region) -> None:
        for value in values.values():
            (rows, y), (columns, x) = map(self._span, held[1:], self._clip.shape[1:3])
            part = self._picture(frame)[rows, columns]
            if self._uploads:
                self._gather(self._uploads.of(part), y, x, value.tensor)
                self._uploads.used()
            else:
                staged = _fill(torch.empty(part.shape, dtype=torch.float32, device=self._route.device), part)
                self._gather(staged, y, x, value.tensor)

    def _gather(self, staged: torch.Tensor, y: Axis, x: Axis, frame: torch.Tensor) -> None:
        gain, shift = self._scaling
        if isinstance(gain, torch.Tensor) and isinstance(shift, torch.Tensor):
            staged, gain, shift = torch.addcmul(shift, staged, gain, out=staged), 1, 0
        patches = Patches(y, x, self._encoder.layers[0].padding_mode, float(gain), float(shift))
        self._route.gather_patches(staged, patches, frame)
