"""Decoding by a plan that a test chooses, and measuring the memory that a decode takes on the CPU."""

import contextlib
import dataclasses
import itertools
import weakref

import pytest
import torch
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from comfyui_tacit.vae import job, shelf
from comfyui_tacit.vae.plan import Planner, _cuts


@dataclasses.dataclass(frozen=True)
class Layout:
    cuts: tuple
    grids: tuple
    chunk_elements: int = 18_000_000
    window: int | None = None


@contextlib.contextmanager
def planned_as(layout):
    def plan(planner, *_):
        edges = itertools.pairwise((0, *layout.cuts, len(planner._stages)))
        sections = [
            planner._section(range(*pair), grid, layout.chunk_elements)
            for pair, grid in zip(edges, layout.grids, strict=True)
        ]
        whole = planner.plan_of(sections)
        return dataclasses.replace(whole, window=layout.window or whole.window)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Planner, "plan", plan)
        yield


def cuts_of(description):
    return list(_cuts(description.stages))


@st.composite
def layouts(draw, description, latent_size, most_tiles=3):
    cuts = tuple(sorted(draw(st.sets(st.sampled_from(cuts_of(description))))))
    grid = st.tuples(*(st.integers(1, min(side, most_tiles)) for side in latent_size[1:]))
    grids = tuple(draw(grid) for _ in range(len(cuts) + 1))
    frames = description.output_shape(latent_size)[0]
    window = draw(st.none() | st.integers(max(1, frames // 4), frames))
    return Layout(cuts, grids, draw(st.sampled_from([1, 5_000, 18_000_000])), window)


class Allocations(TorchDispatchMode):
    """The most bytes that tensors made inside the block held at once, apart from a decode's result and host buffers.

    What an operation allocates inside itself is not seen.
    """

    def __init__(self):
        super().__init__()
        self.peak = self.host_peak = 0
        self._device, self._host, self._ignored = weakref.WeakSet(), weakref.WeakSet(), weakref.WeakSet()

    def __enter__(self):
        self._patch = pytest.MonkeyPatch()
        for module, name, storages in [
            (job, "new_result", self._ignored),
            (job, "new_buffer", self._host),
            (shelf, "new_buffer", self._host),
        ]:
            self._patch.setattr(module, name, self._counted_in(storages, getattr(module, name)))
        return super().__enter__()

    def __exit__(self, *exception):
        self._patch.undo()
        return super().__exit__(*exception)

    def _counted_in(self, storages, allocate):
        def counted(*args):
            peak, tensor = self.peak, allocate(*args)
            self._device.discard(tensor.untyped_storage())
            storages.add(tensor.untyped_storage())
            self.peak, self.host_peak = peak, max(self.host_peak, sum(storage.nbytes() for storage in self._host))
            return tensor

        return counted

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view and not operation._schema.is_mutable:
            self._device.update(leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf))
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._device))
        return result
