"""Decoding by a plan that a test chooses, and measuring the memory that a decode takes on the CPU."""

import contextlib
import dataclasses
import functools
import itertools
import weakref

import pytest
import torch
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from comfyui_tacit.kernels.conv.torch_route import TorchMethod
from comfyui_tacit.vae import job
from comfyui_tacit.vae.engine import host_frames, memory
from comfyui_tacit.vae.engine.engine import Engine
from comfyui_tacit.vae.engine.pixel_frames import PixelFrames
from comfyui_tacit.vae.planner.plan import Planner, _cuts
from comfyui_tacit.vae.planner.section import Chunking

from .encoders import pixels_for


@dataclasses.dataclass(frozen=True)
class Layout:
    cuts: tuple
    grids: tuple
    chunk_elements: int = 18_000_000
    window: int | None = None
    winograd_frames: int = 0
    in_pairs: bool = False


@contextlib.contextmanager
def planned_as(layout):
    def plan(planner, *_):
        edges = itertools.pairwise((0, *layout.cuts, len(planner._stages)))
        chunking = Chunking(layout.chunk_elements, layout.winograd_frames, layout.in_pairs)
        sections = [
            planner._section(range(*pair), grid, chunking) for pair, grid in zip(edges, layout.grids, strict=True)
        ]
        whole = planner.plan_of(sections)
        return dataclasses.replace(whole, window=layout.window or whole.window)

    def start_engine(model, program, plan, *options):
        followed.append(tuple(section.grid for section in plan.sections))
        return Engine(model, program, plan, *options)

    followed = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Planner, "plan", plan)
        patch.setattr(job, "Engine", start_engine)
        patch.setattr(job, "model_for", lambda model, *_: model)  # The cuts count the clip's stages.
        yield
    assert set(followed) == {layout.grids}, "an untiled decode would agree with itself"


def cuts_of(description):
    return list(_cuts(description.stages))


@st.composite
def layouts(draw, description, input_size, most_tiles=3):
    cuts = tuple(sorted(draw(st.sets(st.sampled_from(cuts_of(description))))))
    smallest = min(extent[1:] for extent in description.extents(input_size))
    grid = st.tuples(*(st.integers(1, min(side, most_tiles)) for side in smallest))
    grids = tuple(draw(grid) for _ in range(len(cuts) + 1))
    if description.has_group_norms:
        grids = tuple((rows, 1) for rows, _ in grids)
    frames = description.output_shape(input_size)[0]
    window = draw(st.none() | st.integers(max(1, frames // 4), frames))
    return Layout(cuts, grids, draw(st.sampled_from([1, 5_000, 18_000_000])), window)


@contextlib.contextmanager
def without_reuse():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PixelFrames, "repeats", lambda *_: False)
        yield


@st.composite
def clips_and_layouts(draw, model, most_frames, longest_side, most_changes=3, fewest_frames=1):
    """Runs of steady frames lie anywhere in the clip, unless `most_changes` is None."""
    family = model.description
    size = draw(st.tuples(st.integers(fewest_frames, most_frames), *[st.integers(1, longest_side)] * 2))
    frames = 1 + (size[0] - 1) * family.frame_scale
    changes = most_changes and draw(st.none() | st.sets(st.integers(1, frames), max_size=most_changes))
    pixels = pixels_for(model, *size, repeats=() if changes is None else set(range(1, frames)) - changes)
    input_size = (frames, *(side // family.pixel_patch for side in pixels.shape[2:4]))
    return pixels, draw(layouts(family, input_size, most_tiles=2))


def compute_nothing(monkeypatch):
    """On route torch. Frames still take their slots."""
    monkeypatch.setattr(TorchMethod, "convolve", lambda *_: None)
    monkeypatch.setattr(job.math, "isfinite", lambda _: True)


class Live:
    """Tensors that have not been freed, and the most bytes that they held at once."""

    def __init__(self):
        self.peak, self._storages = 0, weakref.WeakSet()

    def add(self, tensor):
        self._storages.add(tensor.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._storages))
        return tensor


@contextlib.contextmanager
def host_buffers():
    live = Live()
    with pytest.MonkeyPatch.context() as patch:
        for module in (job, host_frames):
            patch.setattr(module, "new_buffer", lambda *args: live.add(memory.new_buffer(*args)))
        yield live


@functools.cache
def _allocates(operation):
    return not operation.is_view and not operation._schema.is_mutable


class _Recording(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """Nothing is compiled here, and torch's guard against that costs more than a small operation."""
        return False

    def __init__(self, live):
        super().__init__()
        self._live = live

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if _allocates(operation):
            for tensor in [result] if torch.is_tensor(result) else filter(torch.is_tensor, tree_leaves(result)):
                self._live.add(tensor)
        return result


@contextlib.contextmanager
def working_memory():
    """Every new tensor but a decode's result and host buffers. What an operation allocates inside is not seen."""

    def unseen(shape, dtype, *_):
        with _disable_current_modes():
            return torch.empty(shape, dtype=dtype)

    live = Live()
    with pytest.MonkeyPatch.context() as patch, _Recording(live):
        patch.setattr(memory, "_fillable", unseen)
        yield live
