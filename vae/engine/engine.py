"""Runs any family's stages by a plan: window by window, section by section, tile by tile, a few frames at a time."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from ...kernels.conv.group_norm import Band, new_totals
from ...kernels.layout.frames import ceil_div
from ...kernels.layout.tensors import without_autocast
from ..network.reach import even_parts, held_pixels, needed_frames, tile_parts, within
from ..network.recipes import Pair
from ..planner.plan import Plan
from ..planner.program import Program
from ..planner.section import OUTPUT_BUFFERS, Section, output_dtype
from .host_frames import HostFrames
from .memory import plain_empty, release_cache_beyond
from .model import Layers, Model
from .noise import seeded_noise
from .pool import Pool
from .running_attention import running_without_layer
from .running_conv import RunningConv
from .running_stage import Place, Region, RunningStage, Values, miscount


class ResultPart(NamedTuple):
    """A few frames of one tile of the result."""

    pixels: torch.Tensor
    """(f, h, w, C) in fp32, of a picture or a latent. It is overwritten OUTPUT_BUFFERS parts later."""
    place: Region
    window: range
    tile: int
    tiles: int

    @property
    def whole_frames(self) -> int:
        """How many of the clip's frames have all their tiles once this part is there."""
        return self.place.frames.stop if self.tile == self.tiles - 1 else self.window.start

    @property
    def progress(self) -> int:
        """The work so far, in frames of the clip."""
        done = self.tile * len(self.window) + self.place.frames.stop - self.window.start
        return self.window.start + done // self.tiles


class Source(Protocol):
    """Where a section's frames come from."""

    def repeats(self, name: str, frame: int) -> bool:
        """Whether a value equals the frame before's. If so, it is not fetched, unless it is a tile's first."""

    def fetch(self, frame: int, values: Values, held: Region) -> None:
        """Fill values that cover `held`."""


class _Chunk(NamedTuple):
    """What leaves a section's last stage."""

    values: list[Values]
    held: Region
    exact: Region
    tile: int


_Tile = tuple[Region, list[Region]]
"""Its own part of a section's output, and what it holds before each stage and after the last."""


class _Memory(NamedTuple):
    """What a section has on the device."""

    layers: Layers
    pool: Pool
    workspace: torch.Tensor
    bands: dict[int, Band]
    """For the GroupNorms of a section in several tiles, by their stage."""


def _chunks_of(frames: int, section: Section, shortfall: int, first_is_single: bool) -> list[int]:
    """The lengths in which frames enter a section, as even as whole pairs allow."""
    longest = section.chunk_lengths[0]
    if first_is_single and section.winograd_stages:
        # Every later frame grows into four, which fill Winograd's tiles along time.
        return [1, *(min(longest, frames - start) for start in range(1, frames, longest))]
    unit = 2 if section.in_pairs and longest % 2 == 0 else 1
    units = ceil_div(frames + shortfall, unit)
    stops = [min(frames, part.stop * unit - shortfall) for part in even_parts(units, ceil_div(units * unit, longest))]
    return [stop - start for start, stop in itertools.pairwise([0, *stops])]


class Engine:
    def __init__(self, model: Model, program: Program, plan: Plan, spare: float, seed: int) -> None:
        """`spare` is the memory beyond the plan's peak that torch may keep in its cache."""
        self._packed = None if plan.parks_weights or plan.sheds_weights else model.packed_for(program)
        if self._packed is None:
            model.park(program)
            release_cache_beyond(spare, program.route.device)
        # With their room set aside now, a later section's weights go up while the one before it still runs.
        shed = plan.sections if plan.sheds_weights else ()
        self._to_shed = {section.stages: model.fetched(program, section.stages) for section in shed}
        self._model, self._description, self._program = model, model.description, program
        self._route, self._plan, self._spare, self._seed = program.route, plan, spare, seed
        self._extents = self._description.extents(plan.input_size)
        self._output_buffers: Iterator[torch.Tensor] | None = None
        self._lasting: _Memory | None = None
        self.queued_frames = 0.0
        """The work that the current run has queued in any section, in frames of the result."""

    def run(self, new_source: Callable[[], Source], wanted: range) -> Generator[ResultPart | None, None, None]:
        """The `wanted` frames of one clip's result, queued on the route's device.

        It yields None now and then while it has no pixels to show, so that the caller can cancel.
        """
        for start in wanted[:: self._plan.window]:
            self.queued_frames = start
            yield from self._run_window(new_source, range(start, min(start + self._plan.window, wanted.stop)))
            if len(self._plan.sections) > 1:
                # Only the last section has room for output buffers, so the caller must let go of them now.
                self._output_buffers = None
                yield None

    def _run_window(self, new_source: Callable[[], Source], window: range) -> Generator[ResultPart | None, None, None]:
        stages, source = self._description.stages, new_source()
        frames = needed_frames(stages, window, [extent[0] for extent in self._extents])
        costs = [section.cost_of(map(len, frames[section.stages.start :])) for section in self._plan.sections]
        for section, cost in zip(self._plan.sections, costs, strict=True):
            end = section.stages.stop
            _, height, width = self._extents[end]
            chunks = self._run_section(section, source, frames, (height, width), len(window) * cost / sum(costs))
            if end == len(stages):
                yield from (self._result_part(chunk, window, section) if chunk.values else None for chunk in chunks)
                return
            whole = Region(frames[end], range(height), range(width))
            staying_on = self._route.device if self._plan.frames_stay else None
            source = host_frames = HostFrames.empty(stages[end].inputs, whole, self._route.dtype, staying_on)
            for chunk in chunks:
                for offset, frame in enumerate(chunk.exact.frames):
                    host_frames.put(frame, chunk.values[offset], chunk.held, chunk.exact, stages[end].reuses_frames)
                yield None
            host_frames.wait()

    def _memory_for(self, section: Section) -> _Memory:
        """A plan's only section keeps it for the next batch item, since a new pool is slow beside a small clip."""
        if self._lasting:
            return self._lasting._replace(bands={})
        device = self._route.device
        release_cache_beyond(self._spare, device)
        layers = self._packed or self._to_shed.pop(section.stages, None)
        memory = _Memory(
            layers or self._model.fetched(self._program, section.stages),
            Pool(dict(section.slot_counts), device),
            plain_empty((section.workspace_bytes,), torch.uint8, device),
            {},
        )
        self._lasting = memory if len(self._plan.sections) == 1 else None
        return memory

    def _run_section(
        self, section: Section, source: Source, frames: Sequence[range], size: tuple[int, int], work: float
    ) -> Iterator[_Chunk]:
        """`work` is its share of `queued_frames`."""
        first, end = section.stages.start, section.stages.stop
        stages, memory, tiles = self._program.stages[first:end], self._memory_for(section), []
        for rows, columns in itertools.product(*map(tile_parts, [stages] * 2, size, section.grid)):
            spans = held_pixels(stages, rows, size[0]), held_pixels(stages, columns, size[1])
            tiles.append((Region(frames[end], rows, columns), list(map(Region, frames[first : end + 1], *spans))))
        work /= section.tiles * (1 + len(section.summed_stages))
        for index in section.summed_stages:
            yield from self._sum_up(index, section, source, tiles, memory, work)
        for tile, (own, regions) in enumerate(tiles):
            done = frames[end].start
            for values in self._run_tile(section, source, regions, memory, work):
                yield _Chunk(values, regions[-1], own._replace(frames=range(done, done := done + len(values))), tile)
            if done != frames[end].stop:
                raise miscount(done - frames[end].start, len(frames[end]))

    def _sum_up(
        self, index: int, section: Section, source: Source, tiles: Sequence[_Tile], memory: _Memory, work: float
    ) -> Iterator[_Chunk]:
        """Run every tile as far as a GroupNorm, and keep only its sums. Parking whole frames would take gigabytes."""
        assert section.grid[1] == 1
        (_, height, width), last_height = self._extents[index + 1], self._extents[section.stages.stop][1]
        depth, groups = index - section.stages.start + 1, self._description.stages[index].norm_groups
        whole = Band(new_totals(len(tiles[0][1][depth].frames), groups, self._route.device), height * width)
        for tile, (own, regions) in enumerate(tiles):
            top, bottom = (
                row * height // last_height - regions[depth].rows.start for row in (own.rows.start, own.rows.stop)
            )
            memory.bands[index] = whole._replace(summed_rows=range(top, bottom))
            for _ in self._run_tile(section, source, regions[: depth + 1], memory, work):
                yield _Chunk([], regions[-1], own._replace(frames=range(0)), tile)
        memory.bands[index] = whole

    def _run_tile(
        self, section: Section, source: Source, regions: Sequence[Region], memory: _Memory, work: float
    ) -> Iterator[list[Values]]:
        """Depth first: a chunk goes as far as it can before the next starts, so memory does not grow with the clip.

        It goes as far as `regions` do.
        """
        places = zip(section.stages, itertools.pairwise(regions), strict=False)
        # Each starts when frames first reach it, so the card does not wait for them all.
        unstarted = (self._start_stage(section, memory, index, *pair) for index, pair in places)
        running = [next(unstarted)]
        fetched, count = self._fetched(section, source, regions[0], memory.pool), len(regions[0].frames)
        first_is_single = self._description.first_frame_passes and 0 in regions[0].frames
        for part in _chunks_of(count, section, running[0].shortfall(section.chunk_lengths[0]), first_is_single):
            waiting = [(0, running[0].admitted(list(itertools.islice(fetched, part))))]
            self.queued_frames += work * part / count
            while waiting:
                index, frames = waiting.pop()
                with without_autocast(self._route.device):
                    while frames and index < len(running):
                        length = section.chunk_lengths[index]
                        if length < len(frames):
                            # Of an even number, the last frame has no partner either, so nothing would be gained.
                            length -= running[index].shortfall(length) * (len(frames) % 2)
                            waiting.append((index, frames[length:]))
                            del frames[length:]
                        frames, index = running[index](frames), index + 1
                        if index == len(running):
                            running += itertools.islice(unstarted, 1)
                        if index < len(running):
                            frames = running[index].admitted(frames)
                yield frames
                # Whoever still refers to the list must not keep its slots from the pool.
                frames.clear()

    def _start_stage(
        self, section: Section, memory: _Memory, index: int, incoming: Region, outgoing: Region
    ) -> RunningStage:
        stage, own = self._program.stages[index], index - section.stages.start
        shape, dtype = (len(outgoing.rows), len(outgoing.columns), stage.out_channels), output_dtype(stage, self._route)
        take = functools.partial(memory.pool.take, section.output_slots[own], shape, dtype, stage.float_output)
        gathers = section.chunk_lengths[own] if own and self._description.starts_level(index) else 1
        pairing = self._description.pair_starts[index], section.in_pairs
        place = Place(stage, incoming, outgoing, take, gathers, memory.bands.get(index), *pairing)
        if stage.layer is None:
            return running_without_layer(place, self._program.attentions.get(index))
        noise = self._noise(stage.noise, self._extents[index + 1][1:], outgoing) if stage.noise else None
        has_workspace = index in section.winograd_stages or self._program.methods[index][0].needs_workspace
        return RunningConv(place, self._route, memory.layers(index), memory.workspace if has_workspace else None, noise)

    def _noise(self, key: str, size: tuple[int, int], held: Region) -> Pair:
        _, rows, columns = held
        plane = seeded_noise(self._seed, key, size)[rows.start : rows.stop, columns.start : columns.stop, None]
        device, dtype = self._route.device, self._route.dtype
        return plane.to(device, dtype), self._model.weights[key].flatten().to(device, dtype)

    def _fetched(self, section: Section, source: Source, held: Region, pool: Pool) -> Iterator[Values]:
        stage, last = self._description.stages[section.stages.start], Values()

        def fetch(frame: int) -> Values:
            nonlocal last
            new = {
                name: pool.take(slot, (len(held.rows), len(held.columns), channels), self._route.dtype)
                for (name, channels), slot in zip(stage.inputs, section.input_slots, strict=True)
                if not (last and source.repeats(name, frame))
            }
            source.fetch(frame, new, held)
            values = last | new
            last = values if stage.reuses_frames and frame + 1 in held.frames else {}
            return values

        return map(fetch, held.frames)

    def _result_part(self, chunk: _Chunk, window: range, section: Section) -> ResultPart:
        if self._output_buffers is None:
            self._output_buffers = itertools.cycle(
                plain_empty(
                    (OUTPUT_BUFFERS, section.output_buffer_elements), torch.float32, self._route.device
                ).unbind()
            )
        patch, name = self._description.output_patch, self._description.steps[-1].target
        (frames, rows, columns), channels = chunk.exact, self._description.stages[-1].out_channels
        exact = within(rows, chunk.held.rows), within(columns, chunk.held.columns)
        pixels = next(self._output_buffers)[: len(frames) * len(rows) * len(columns) * channels]
        squares = pixels.view(len(frames), len(rows), patch, len(columns), patch, -1)
        for target, values in zip(squares, chunk.values, strict=True):
            target.copy_(values[name].tensor[exact].unflatten(2, (-1, patch, patch)).permute(0, 4, 1, 3, 2))
        place = Region(frames, *(range(span.start * patch, span.stop * patch) for span in (rows, columns)))
        return ResultPart(pixels.view(*map(len, place), -1), place, window, chunk.tile, section.tiles)
