"""A run of stages in one grid of tiles: the memory that it takes and about how long. Pure arithmetic."""

import collections
import functools
import math
import operator
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...kernels.conv.attention import attention_scratch_bytes
from ...kernels.conv.group_norm import totals_bytes
from ...kernels.conv.layer import MAX_FRAMES
from ...kernels.conv.method import ConvRoute
from ...kernels.conv.winograd_sizes import MOST_BAND_BYTES
from ...kernels.layout.frames import bytes_of, ceil_div, round_up
from ..network.description import Extent
from ..network.reach import held_pixels, tile_parts
from ..network.stage import WHOLE_CLIP, Stage
from ..network.steps import Attention, FirstFrame
from .cost import Price, Size, StageCost
from .program import Program
from .slots import slot_size

OUTPUT_BUFFERS = 4
"""Chunks of pixels on their way to the host: enough to hide the host's copy, and few enough for a prompt Cancel."""

# torch's allocator keeps what it has freed, and scratch memory comes in many sizes.
_SCRATCH_SLACK = 1.25
# Those that torch makes as it scales and pads a picture.
_PICTURE_COPIES = 2
_BAND_BYTES_PER_ELEMENT, _LEAST_BAND_BYTES = 32, 32 * 2**20


class Chunking(NamedTuple):
    """How many frames a stage takes in one call."""

    chunk_elements: int
    """Small frames go several at a time, until a launch has this many."""
    winograd_frames: int = 0
    """Winograd's stages get a multiple of this many frames per call. With 0 it is not used."""
    in_pairs: bool = False
    """Stages that pair frames get whole pairs. Alone, a frame has the same bits but takes longer."""
    longest_bands: bool = False

    @property
    def band_bytes(self) -> int:
        """For Winograd's tiles. Shorter chunks are chosen to save memory, so their bands shrink too."""
        usual = max(_BAND_BYTES_PER_ELEMENT * self.chunk_elements, _LEAST_BAND_BYTES)
        return MOST_BAND_BYTES if self.longest_bands else usual


@dataclass(frozen=True)
class Section:
    """Every tile goes through all the stages and all the frames before the next starts, so only its history is held."""

    stages: range
    grid: tuple[int, int]
    """Rows and columns of tiles."""
    chunk_lengths: tuple[int, ...]
    """The most frames that enter each stage at once."""
    input_slots: tuple[int, ...]
    output_slots: tuple[int, ...]
    """Slot sizes: for each of the first stage's inputs, and for each stage's outputs."""
    slot_counts: tuple[tuple[int, int], ...]
    """The pool, as (size, count)."""
    output_buffer_elements: int
    """In the largest chunk of pixels. It is 0 unless this is the last section."""
    scratch_bytes: int
    frame_costs: tuple[float, ...]
    """For each stage, the time that one input frame takes in all tiles."""
    winograd_stages: frozenset[int]
    """Those that take Winograd because of this plan, and whose rounding depends on it."""
    workspace_bytes: int
    """One block for those, squares and box sums, since torch would keep a block of each size that they asked for."""
    upload_elements: int
    """In the largest tile of a picture. It is 0 unless this is an encoder's first section."""
    summed_stages: tuple[int, ...]
    """Those whose GroupNorm needs sums from every tile. Before anything else, all tiles run as far as each of them."""
    in_pairs: bool
    """Chunks of an even length end where a pair does."""

    @functools.cached_property
    def tiles(self) -> int:
        return math.prod(self.grid)

    @functools.cached_property
    def pool_bytes(self) -> int:
        return sum(size * count for size, count in self.slot_counts)

    def cost_of(self, lengths: Iterable[int]) -> float:
        """Given how many frames enter each of its stages."""
        return sum(map(operator.mul, self.frame_costs, lengths))

    @property
    def output_buffer_bytes(self) -> int:
        return OUTPUT_BUFFERS * self.output_buffer_elements * bytes_of(torch.float32)

    @property
    def upload_buffers(self) -> int:
        """The next chunk's pictures arrive while this one's are computed."""
        return self.chunk_lengths[0] + 1

    @property
    def working_bytes(self) -> int:
        uploads = (self.upload_buffers + _PICTURE_COPIES) * self.upload_elements * bytes_of(torch.float32)
        return self.pool_bytes + self.output_buffer_bytes + self.scratch_bytes + self.workspace_bytes + uploads


def output_dtype(stage: Stage, route: ConvRoute) -> torch.dtype:
    return torch.float32 if stage.float_output else route.dtype


class Sections:
    """Works out the sections of one job."""

    def __init__(self, program: Program, input_size: Extent) -> None:
        self._description, self._stages, self._route = program.description, program.stages, program.route
        self._methods, self._attentions, self._pairing = program.methods, program.attentions, program.pairing_stages
        extents = program.description.extents(input_size)
        self.lengths, self.sizes = [extent[0] for extent in extents], [extent[1:] for extent in extents]
        """The whole clip before each stage and after the last."""
        self._costs = list(map(StageCost, self._stages, program.methods, self.lengths))
        self._longest_sides: dict[tuple[range, int, int], list[int]] = {}

    def section(self, stages: range, grid: tuple[int, int], chunking: Chunking) -> Section:
        (height, width), (rows, columns) = self.sizes[stages.stop], grid
        sizes = list(zip(self._longest(stages, height, rows), self._longest(stages, width, columns), strict=True))
        chunks = self._chunk_lengths(stages, sizes, chunking)
        prices = self._prices(stages, sizes, chunks, chunking)
        first, last = self._stages[stages[0]], self._stages[stages[-1]]
        inputs = {name: slot_size((*sizes[0], channels), self._route.dtype) for name, channels in first.inputs}
        outputs = [
            slot_size((*size, stage.out_channels), output_dtype(stage, self._route), stage.float_output)
            for stage, size in zip(self._stages[stages.start : stages.stop], sizes[1:], strict=True)
        ]
        output_buffer = chunks[-1] * last.frame_split * math.prod(sizes[-1]) * last.out_channels
        scratch = max(map(self._scratch_bytes, stages, sizes)) + sum(map(self._held_bytes, stages, sizes))
        norms = self.group_norms(stages) if rows > 1 else []
        scratch += sum(self.lengths[index + 1] * totals_bytes(self._stages[index].norm_groups) for index in norms)
        runs = {index: math.prod(grid) * (1 + sum(norm >= index for norm in norms)) for index in stages}
        return Section(
            stages,
            grid,
            tuple(chunks),
            tuple(inputs.values()),
            tuple(outputs),
            tuple(self._slot_counts(stages, chunks, inputs, outputs, chunking.in_pairs).items()),
            output_buffer if stages.stop == len(self._stages) else 0,
            int(_SCRATCH_SLACK * scratch),
            tuple(runs[index] * price.frame_cost for index, price in prices.items()),
            self._winograd_stages(prices),
            max(*(price.winograd_bytes for price in prices.values()), *map(self._workspace_bytes, stages, sizes)),
            self._upload_elements(sizes[0]) if stages.start == 0 and self._description.encodes else 0,
            tuple(norms),
            chunking.in_pairs,
        )

    def group_norms(self, stages: range) -> list[int]:
        return [index for index in stages if self._stages[index].norm_groups]

    def _upload_elements(self, size: Size) -> int:
        patch, taps = self._description.pixel_patch, self._description.pixel_taps
        return math.prod(side * patch + taps - 1 for side in size) * self._description.image_channels

    def _longest(self, stages: range, side: int, count: int) -> list[int]:
        if (key := (stages, side, count)) not in self._longest_sides:
            own = self._stages[stages.start : stages.stop]
            tiles = [held_pixels(own, part, side) for part in tile_parts(own, side, count)]
            self._longest_sides[key] = [max(map(len, spans)) for spans in zip(*tiles, strict=True)]
        return self._longest_sides[key]

    def _prices(
        self, stages: range, sizes: Sequence[Size], chunks: Sequence[int], chunking: Chunking
    ) -> dict[int, Price]:
        calls = zip(stages, sizes[1:], chunks, strict=True)
        choices = chunking.winograd_frames > 0, chunking.band_bytes
        return {index: self._costs[index].price(size, chunk, *choices) for index, size, chunk in calls}

    def _winograd_stages(self, prices: dict[int, Price]) -> frozenset[int]:
        with_workspace = (index for index, price in prices.items() if price.winograd_bytes)
        return frozenset(index for index in with_workspace if self._stages[index].square_start is None)

    def _chunk_lengths(self, stages: range, sizes: Sequence[Size], chunking: Chunking) -> list[int]:
        frames = chunking.winograd_frames
        prices = self._prices(stages, sizes, [frames] * len(stages), chunking) if frames else {}
        feeds_winograd = self._feeding(stages, self._winograd_stages(prices))
        feeds_pairs = self._feeding(stages, self._pairing if chunking.in_pairs else ())
        lengths, arriving = [], MAX_FRAMES
        for index, (height, width) in zip(stages, sizes[1:], strict=True):
            stage = self._stages[index]
            # A layer that widens or narrows the frames should not set the chunk for those after it.
            channels = min(stage.layer.in_channels, stage.out_channels) if stage.layer else stage.out_channels
            if self._description.starts_level(index):
                channels, arriving = stage.out_channels, MAX_FRAMES
            filling = ceil_div(chunking.chunk_elements, height * width * channels)
            if stage.square_start is not None and stage.reach_in_time:
                # Each call transforms the history again. A power of two leaves no short one at the end of what arrives.
                filling = 1 << (filling - 1).bit_length()
            filling = max(filling // frames * frames, frames) if index in feeds_winograd else filling
            filling = round_up(filling, 2) if index in feeds_pairs else filling
            lengths.append(min(arriving, MAX_FRAMES, self.lengths[index], filling))
            arriving = ceil_div(lengths[-1] * stage.frame_split, stage.time_stride)
        for own, index in reversed(list(enumerate(stages[:-1]))):
            # Cut to a multiple of the next stage's chunk, since a pair that is left over would not fill the card.
            is_level = sizes[own + 1] == sizes[own + 2] and self.lengths[index] == self.lengths[index + 1]
            if is_level and index + 1 in feeds_pairs and lengths[own] > lengths[own + 1]:
                lengths[own] -= lengths[own] % lengths[own + 1]
        return lengths

    def _feeding(self, stages: range, fed: Container[int]) -> set[int]:
        """A stage gets no more frames at once than those before it give, unless it gathers them."""
        feeding, is_wanted = set(), False
        for index in reversed(stages):
            is_wanted = index in fed or (is_wanted and not self._stages[index].is_strided)
            feeding |= {index} if is_wanted else set()
        return feeding

    def _slot_counts(
        self, stages: range, chunks: Sequence[int], inputs: dict[str, int], outputs: Sequence[int], in_pairs: bool
    ) -> dict[int, int]:
        """Histories are always held. Beside them, each size needs as many slots as its busiest stage has in flight."""
        histories, waiting, busiest = (collections.defaultdict[int, int](int) for _ in range(3))
        slots, arriving = inputs, chunks[0]
        for name, slot in inputs.items():
            # The last that was fetched is kept in case it repeats, unless a history has it anyway.
            histories[slot] += self._may_be_reused(stages.start) and not self._frames_held(stages.start, name)
        for index, chunk, size in zip(stages, chunks, outputs, strict=True):
            stage = self._stages[index]
            gathered = chunk - 1 if index > stages.start and self._description.starts_level(index) else 0
            for name, slot in slots.items():
                histories[slot] += self._frames_held(index, name) + gathered
            histories[size] += self._outputs_held(index, stages, keeps_size=slots[stage.step.source] == size)
            in_flight = waiting.copy()
            for slot in slots.values():
                waiting[slot] += round_up(max(0, arriving - chunk), 1 + in_pairs)
                in_flight[slot] += arriving
            dropped = stage.frame_split - 1 if stage.first_frame is FirstFrame.KEEPS_LAST_PART else 0
            arriving = min(ceil_div(chunk * stage.frame_split, stage.time_stride), self.lengths[index + 1] + dropped)
            in_flight[size] += arriving * (len(stage.outputs) - stage.overwrites_residual)
            for slot, count in in_flight.items():
                busiest[slot] = max(busiest[slot], count)
            slots = {name: slots[name] for name in stage.carried} | dict.fromkeys(stage.outputs, size)
        return {slot: count + histories[slot] for slot, count in busiest.items()}

    def _frames_held(self, index: int, name: str) -> int:
        """Of one value, from one of the stage's calls to the next."""
        stage, length = self._stages[index], self.lengths[index]
        if name != stage.step.source and name not in stage.history_lengths:
            return min(stage.look_ahead, length)
        # With look-ahead even the clip's last frame is held, to be repeated.
        repeated = int(stage.look_ahead > 0)
        return min(stage.history_lengths[name], length - 1 + repeated) if stage.layer else repeated

    def _may_be_reused(self, index: int) -> bool:
        return self._stages[index].reuses_frames and self.lengths[index] > 1

    def _outputs_held(self, index: int, stages: range, keeps_size: bool) -> int:
        """In case the next frame is the same.

        A norm's result is in its reader's history anyway. And a stage holds its output only while its own history is
        one frame twice, which frees a slot.
        """
        stage = self._stages[index]
        in_history = self._normed_histories.get(index, -1) in stages
        frees_a_slot = keeps_size and not stage.is_strided and self._frames_held(index, stage.step.source) > 1
        return max(0, len(stage.outputs) - in_history - frees_a_slot) * self._may_be_reused(index)

    @functools.cached_property
    def _normed_histories(self) -> dict[int, int]:
        readers = self._description.norm_readers.items()
        return {writer: reader for reader, writer in readers if self._stages[reader].reach_in_time}

    def _held_bytes(self, index: int, size: Size) -> int:
        """What a stage keeps outside the pool while others run."""
        stage, pixel_bytes = self._stages[index], math.prod(size) * bytes_of(self._route.dtype)
        if stage.look_ahead == WHOLE_CLIP:
            return self.lengths[index] * 3 * stage.out_channels * pixel_bytes
        return pixel_bytes if stage.noise else 0

    def _workspace_bytes(self, index: int, size: Size) -> int:
        return max((own.workspace_bytes(*size) for own in self._methods[index]), default=0)

    def _scratch_bytes(self, index: int, size: Size) -> int:
        stage, route = self._stages[index], self._route
        if index in self._attentions:
            return 0
        if isinstance(stage.step, Attention):
            pixels = self._costs[index].attended_pixels(size)
            return attention_scratch_bytes(pixels, stage.out_channels, route.device, route.dtype)
        if not self._methods[index]:
            return 2 * math.prod(size) * (stage.out_channels + 1) * bytes_of(torch.float32)
        time_taps = self._costs[index].time_taps
        return max(own.scratch_bytes(*size, min(time_taps, own.layer.time_taps)) for own in self._methods[index])
