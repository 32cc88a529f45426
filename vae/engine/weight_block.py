"""Packed weights in one block of device memory, and their way there from the host."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import torch

from ...kernels.conv.layer import ConvWeights
from ...kernels.layout.frames import round_up
from ..planner.slots import ALIGNMENT
from .memory import plain_empty
from .upload_stream import UploadStream


def each_part(change: Callable[[torch.Tensor], torch.Tensor], layers: Iterable[ConvWeights]) -> list[ConvWeights]:
    # A loop's variable would keep one layer alive while the next is packed.
    return list(map(lambda weights: ConvWeights(*map(change, weights)), layers))  # noqa: C417


class WeightBlock:
    """Apart, weights would lie among the leftovers of packing, and keep the allocator from giving those back."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._memory, self._used = plain_empty((size,), torch.uint8, device), 0

    def room_for(self, part: torch.Tensor) -> torch.Tensor:
        start, self._used = self._used, self._used + round_up(part.numel() * part.element_size(), ALIGNMENT)
        return self._memory[start : self._used].view(part.dtype).as_strided(part.shape, part.stride())

    def filled_with(self, stages: Iterable[Iterable[ConvWeights]]) -> list[list[ConvWeights]]:
        return [each_part(lambda part: self.room_for(part).copy_(part, non_blocking=True), own) for own in stages]


class ArrivingWeights:
    """Each parked stage goes up when it is first asked for, while the card works on those before it."""

    def __init__(self, parked: Sequence[Sequence[ConvWeights]], size: int, device: torch.device) -> None:
        self._parked, self._block = parked, WeightBlock(size, device)
        self._uploads = UploadStream(device) if device.type == "cuda" else None
        self._arrived: dict[int, list[ConvWeights]] = {}

    def __getitem__(self, stage: int) -> list[ConvWeights]:
        if stage in self._arrived:
            return self._arrived[stage]
        if self._uploads:
            layers = each_part(self._block.room_for, self._parked[stage])
            parts = zip(itertools.chain(*layers), itertools.chain(*self._parked[stage]), strict=True)
            self._uploads.copy(parts, torch.cuda.Event())
        else:
            [layers] = self._block.filled_with([self._parked[stage]])
        return self._arrived.setdefault(stage, layers)
