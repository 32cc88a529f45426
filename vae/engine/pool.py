"""Frames in one block of memory that is laid out ahead, so that the peak is the planned one on any allocator."""

import itertools
import math
from collections.abc import Mapping

import torch

from ..planner.slots import FrameShape, stored_shape
from .memory import plain_empty


class _Slot:
    def __init__(self, memory: torch.Tensor) -> None:
        self._memory = memory
        self._views: dict[tuple[FrameShape, torch.dtype, bool], torch.Tensor] = {}

    def view(self, shape: FrameShape, dtype: torch.dtype, dense: bool) -> torch.Tensor:
        if (view := self._views.get(key := (shape, dtype, dense))) is None:
            stored = stored_shape(shape, dense)
            # In inference mode, a view as another dtype could not be written once the caller has left that mode.
            with torch.inference_mode(False):
                view = self._views[key] = self._memory.view(dtype)[: math.prod(stored)].view(stored)[..., : shape[2]]
        return view


class Frame:
    """Keeps its slot for as long as someone keeps it. The tensor alone does not."""

    __slots__ = ("_free_slots", "_slot", "serial", "tensor")
    _serials = itertools.count()

    def __init__(self, tensor: torch.Tensor, slot: _Slot, free_slots: list[_Slot]) -> None:
        self.tensor, self._slot, self._free_slots = tensor, slot, free_slots
        self.serial = next(self._serials)
        """By it a frame is known again, without its slot being kept."""

    def __del__(self) -> None:
        # Work is queued on one stream, so whatever still reads the slot runs before whatever writes it next.
        self._free_slots.append(self._slot)


class Pool:
    def __init__(self, slot_counts: Mapping[int, int], device: torch.device) -> None:
        """`slot_counts` says how many slots there are of each size in bytes."""
        self._device = device
        sizes = [size for size, count in slot_counts.items() for _ in range(count)]
        self._free: dict[int, list[_Slot]] = {size: [] for size in slot_counts}
        for memory in plain_empty((sum(sizes),), torch.uint8, device).split(sizes):
            self._free[len(memory)].append(_Slot(memory))

    def take(self, size: int, shape: FrameShape, dtype: torch.dtype, dense: bool = False) -> Frame:
        free = self._free[size]
        slot = free.pop() if free else self._beyond_plan(size)
        return Frame(slot.view(shape, dtype, dense), slot, free)

    def _beyond_plan(self, size: int) -> _Slot:
        """A debugger or a profiler may keep frames alive for longer than the engine does."""
        return _Slot(plain_empty((size,), torch.uint8, self._device))
