"""The fastest way to run a network within a budget. Pure arithmetic.

A plan cuts the network into sections. Each has its own grid of tiles, and leaves its frames in host memory for the
next. Where that would take too much of it, the clip goes through all the sections a window of frames at a time.
Where the weights would take much of the budget, they are parked on the host too, and each section fetches its own.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ...kernels.conv.method import Method
from ...kernels.layout.frames import bytes_of, ceil_div
from ..network.description import Extent
from ..network.reach import needed_frames
from ..network.stage import Stage
from ..network.steps import Attention
from .program import Program
from .section import Chunking, Section, Sections

HOST_BYTES = 3 * 2**30
"""The most that should wait in host memory."""

# The first fills a large card. More would cost memory and gain nothing.
_DIRECT_CHUNKINGS = (Chunking(18_000_000), Chunking(9_000_000), Chunking(4_500_000), Chunking(1))
# An encoder's wide layers have long blocks, so a last wave that is partly empty costs more. It may spend memory on
# larger chunks in proportion to its weights, and to the speed of the card.
_CHUNK_ELEMENTS_PER_WEIGHT, _MOST_CHUNK_ELEMENTS = 1 / 3, 54_000_000
# Stills keep no history, so small ones may take the memory of one large one, and then need as few launches.
_LARGE_STILL_PIXELS, _MOST_SMALL_STILLS = 1024**2, 4
_WINOGRAD_CHUNKINGS = (Chunking(18_000_000, 4), Chunking(9_000_000, 2))
_MOST_TILES_PER_SIDE, _MOST_BANDS = 16, 64
# Shorter windows would spend nearly all their time on the frames before them.
_SHORTEST_WINDOW = 32
# A frame beyond any halo's reach of the start, and the last of those that one latent frame gives.
_FAR = 2**30
# A byte's way to the host and back, in the multiply-adds that an H100 does meanwhile.
_BYTE_COST = 60_000
# Parked weights take RAM, which is not worth a smaller gain.
_PARKING_HANDICAP = 1.1
_CLEARLY_LESS = 0.9
# torch's CUDA allocator takes memory for small tensors in blocks of 2 and 20 MiB.
_CUDA_RESERVE = 32 * 2**20


@dataclass(frozen=True)
class Plan:
    input_size: Extent
    sections: tuple[Section, ...]
    window: int
    """Frames of the result that are made together."""
    peak_bytes: int
    """On the device, with the weights, and without a result that is collected there."""
    host_bytes: int
    """Frames that wait on the host, without the result."""
    cost: float
    """The time, in multiply-adds."""
    parks_weights: bool = False
    """Only the running section's weights are on the device."""
    frames_stay: bool = False
    """Between its sections, frames wait on the device and not on the host."""
    sheds_weights: bool = False
    """The latent and room for all weights are on the device from the start. A section that is done frees its own."""

    @property
    def winograd_layers(self) -> int:
        return sum(len(section.winograd_stages) for section in self.sections)


def _packing_bytes(method: Method, dtype: torch.dtype) -> int:
    """While a layer is packed the device holds two more forms of it. Upsampling and pairs fold in fp32."""
    per_weight = 24 if method.layer.upsample else 8 if method.arithmetic.has_pairs else 3 * bytes_of(dtype)
    return method.layer.weight_count * per_weight


def _most_chunk_elements(program: Program, input_size: Extent) -> float:
    """On an H100."""
    description, usual = program.description, _DIRECT_CHUNKINGS[0].chunk_elements
    weights = sum(layer.weight_count for layer in description.layers) * description.encodes
    small_stills = _LARGE_STILL_PIXELS / math.prod(description.picture_size(input_size)[1:])
    for_stills = usual * min(small_stills, _MOST_SMALL_STILLS) * description.frames_are_independent
    return max(weights * _CHUNK_ELEMENTS_PER_WEIGHT, for_stills)


def _chunkings(program: Program, input_size: Extent) -> tuple[Chunking, ...]:
    """The fastest comes first."""
    elements = min(_MOST_CHUNK_ELEMENTS, int(_most_chunk_elements(program, input_size) * program.route.relative_speed))
    is_larger = elements > 1.5 * _DIRECT_CHUNKINGS[0].chunk_elements
    chunkings = (Chunking(elements),) * is_larger + _DIRECT_CHUNKINGS
    if program.allows_winograd:
        # Only on a card as fast as an H100 are the longest bands worth their memory.
        longest = (_WINOGRAD_CHUNKINGS[0]._replace(longest_bands=True),) * (program.route.relative_speed >= 1)
        chunkings = longest + _WINOGRAD_CHUNKINGS + chunkings
    if program.pairing_stages:
        return (*(chunking._replace(in_pairs=True) for chunking in chunkings), chunkings[-1])
    return chunkings


def _cuts(stages: Sequence[Stage]) -> Iterator[int]:
    """Where a section may start: once attention has seen whole frames, and wherever the frames are smallest."""
    grows = [stage.scale * stage.frame_split > 1 for stage in stages]
    for index in range(2, len(stages)):
        is_smallest = stages[index - 1].is_strided or (grows[index] and not grows[index - 1])
        if is_smallest or isinstance(stages[index - 2].step, Attention):
            yield index


class Planner:
    def __init__(self, program: Program, input_size: Extent, may_shed: bool = False) -> None:
        """For one batch item, whose frames and sides at the first stage are `input_size`.

        A decoder `may_shed` weights that nothing needs on the device after this item.
        """
        description, route = program.description, program.route
        self._stages, self._input_size, self._dtype = description.stages, input_size, route.dtype
        self._sections = Sections(program, input_size)
        self._chunkings = _chunkings(program, input_size)
        self._section = functools.cache(self._sections.section)
        self._search = functools.lru_cache(maxsize=8)(self._fastest_plan)
        self._frames, *frame_shape = description.output_shape(input_size)
        self._frame_bytes = math.prod(frame_shape) * bytes_of(torch.float32)
        self._program, self._reserve = program, _CUDA_RESERVE * (route.device.type == "cuda")
        self._parking_choices = (False, True) if program.may_park_weights else (False,)
        self._packing_bytes = max(_packing_bytes(method, route.dtype) for method in program.all_methods)
        self._byte_cost, self._may_shed = _BYTE_COST * route.relative_speed, may_shed

    @functools.cached_property
    def unlimited(self) -> Plan:
        """One section, unless two take clearly less memory with all the frames between them on the device."""
        whole, description = self.plan_of([self._largest(range(len(self._stages)))]), self._program.description
        enough, cuts = _CLEARLY_LESS * whole.peak_bytes, list(_cuts(self._stages))
        plans: list[Plan] = []
        # Only a still's slots stand idle for long, and only a GroupNorm makes tiles costly. A mosaic's are small.
        if (description.frames_are_independent or description.has_group_norms) and not description.mosaic:
            plans += map(self._cut_on_the_device, cuts)
        if self._may_shed:
            heavy = (cut for cut in cuts if whole.peak_bytes - self._program.weight_bytes_of(range(cut)) < enough)
            plans += (self._cut_on_the_device(cut, sheds=True) for cut in heavy)
        leanest = min(plans, key=lambda plan: plan.peak_bytes, default=whole)
        return leanest if leanest.peak_bytes < enough else whole

    def _cut_on_the_device(self, cut: int, sheds: bool = False) -> Plan:
        sections = self._largest(range(cut)), self._largest(range(cut, len(self._stages)))
        peak_bytes = self._shedding_bytes(*sections) if sheds else self._peak_bytes(sections, False)
        peak_bytes += self._host_frame_bytes(sections, self._sections.lengths)
        cost = sum(section.cost_of(self._sections.lengths[section.stages.start :]) for section in sections)
        return Plan(
            self._input_size, sections, self._frames, peak_bytes, 0, cost, frames_stay=True, sheds_weights=sheds
        )

    def _shedding_bytes(self, first: Section, second: Section) -> int:
        """As with parked weights, except that the second section's arrive during the first."""
        latent = math.prod(self._input_size) * self._program.description.input_channels * bytes_of(self._dtype)
        at_first = self._bytes_beside(first.stages, parks=False) + first.working_bytes
        return latent + max(at_first, self._peak_bytes([second], parks=True))

    @functools.cached_property
    def least_budget(self) -> int:
        smallest = [list(map(self._smallest, parts)) for _, parts in self._partitions]
        return min(self._peak_bytes(sections, parks) for sections in smallest for parks in self._parking_choices)

    def fits_unlimited(self, budget: float) -> bool:
        return self.unlimited.peak_bytes <= budget

    def allows(self, budget: float) -> bool:
        # The first test is far quicker.
        return self.fits_unlimited(budget) or self.least_budget <= budget

    def plan(self, budget: float, streaming: bool = False, host_bytes: float = HOST_BYTES) -> Plan:
        """The fastest plan within `budget`, or within `least_budget` if that is more.

        When `streaming`, finished tiles wait on the host too, until their frames are whole.
        """
        if self.fits_unlimited(budget):
            return self.unlimited
        return self._search(max(budget, self.least_budget), streaming, host_bytes)

    def _fastest_plan(self, budget: float, streaming: bool, host_bytes: float) -> Plan:
        @functools.cache
        def fastest(stages: range, parks: bool) -> Section:
            return self._fastest_section(stages, budget - self._bytes_beside(stages, parks))

        best, best_rank = self.unlimited, math.inf
        for parks in self._parking_choices:
            handicap = _PARKING_HANDICAP if parks else 1
            for untiled_cost, parts in self._partitions:
                if best_rank <= untiled_cost * handicap:
                    break
                if self._peak_bytes(list(map(self._smallest, parts)), parks) <= budget:
                    plan = self.plan_of([fastest(stages, parks) for stages in parts], streaming, host_bytes, parks)
                    # Even the shortest window may overrun the host. Twice the allowance is as bad as 4x the work.
                    overrun = max(1, plan.host_bytes / max(1, host_bytes))
                    if (rank := plan.cost * handicap * overrun**2) < best_rank:
                        best, best_rank = plan, rank
        return best

    def plan_of(
        self, sections: Sequence[Section], streaming: bool = False, host_bytes: float = HOST_BYTES, parks: bool = False
    ) -> Plan:
        """With as few windows as `host_bytes` allows."""

        def waiting(window: int) -> int:
            unfinished = window * self._frame_bytes if streaming and sections[-1].tiles > 1 else 0
            return unfinished + self._host_frame_bytes(sections, self._most_needed(window))

        shortest = 1 if self._program.description.frames_are_independent else _SHORTEST_WINDOW
        lengths = range(min(shortest, self._frames), self._frames + 1)
        longest = lengths[max(0, bisect.bisect_right(lengths, host_bytes, key=waiting) - 1)]
        window = ceil_div(self._frames, ceil_div(self._frames, longest))
        fetching = ceil_div(self._frames, window) * self._program.weight_bytes * self._byte_cost / 2 if parks else 0
        needs = self._peak_bytes(sections, parks), waiting(window), self._cost(sections, window) + fetching
        return Plan(self._input_size, tuple(sections), window, *needs, parks)

    @functools.cached_property
    def _partitions(self) -> list[tuple[float, list[range]]]:
        """Every way to cut the stages, with the time that it takes before any tiling. The quickest comes first."""
        cuts, partitions = list(_cuts(self._stages)), []
        for chosen in (chosen for count in range(len(cuts) + 1) for chosen in itertools.combinations(cuts, count)):
            parts = list(itertools.starmap(range, itertools.pairwise((0, *chosen, len(self._stages)))))
            partitions.append((self._cost([self._largest(stages) for stages in parts], self._frames), parts))
        return sorted(partitions, key=lambda partition: partition[0])

    def _finest_grid(self, stages: range) -> tuple[int, int]:
        height, width = min(self._sections.sizes[stages.start], self._sections.sizes[stages.stop])
        if self._sections.group_norms(stages):  # They are summed by whole rows.
            return min(height, _MOST_BANDS), 1
        return min(height, _MOST_TILES_PER_SIDE), min(width, _MOST_TILES_PER_SIDE)

    def _smallest(self, stages: range) -> Section:
        return self._section(stages, self._finest_grid(stages), self._chunkings[-1])

    def _largest(self, stages: range) -> Section:
        return self._section(stages, (1, 1), self._chunkings[0])

    def _fastest_section(self, stages: range, room: float) -> Section:
        if self._largest(stages).working_bytes <= room:
            return self._largest(stages)
        lengths = self._sections.lengths[stages.start : stages.stop]
        fitting = [
            self._smallest(stages),
            *(s for chunking in self._chunkings for s in self._coarsest(stages, chunking, room)),
        ]
        return min(fitting, key=lambda section: section.cost_of(lengths))

    def _coarsest(self, stages: range, chunking: Chunking, room: float) -> Iterator[Section]:
        """For each number of rows, the grids that fit with fewer columns than any before."""
        most_rows, columns = self._finest_grid(stages)
        for rows in range(1, most_rows + 1):
            while columns and (section := self._section(stages, (rows, columns), chunking)).working_bytes <= room:
                yield section
                columns -= 1

    def _bytes_beside(self, stages: range, parks: bool) -> int:
        """What the device holds beyond the working memory of these stages."""
        return self._reserve + (self._program.weight_bytes_of(stages) if parks else self._program.weight_bytes)

    def _peak_bytes(self, sections: Sequence[Section], parks: bool) -> int:
        running = (self._bytes_beside(section.stages, parks) + section.working_bytes for section in sections)
        return max(self._bytes_beside(range(0), parks) + self._packing_bytes, *running)

    def _needed_lengths(self, wanted: range, lengths: Sequence[int]) -> list[int]:
        return [len(frames) for frames in needed_frames(self._stages, wanted, lengths)]

    def _most_needed(self, window: int) -> list[int]:
        """For a window whose halo no end of the clip cuts short."""
        unbounded = self._needed_lengths(range(_FAR, _FAR + window), [_FAR**2] * len(self._stages))
        return list(map(min, unbounded, self._sections.lengths))

    def _host_frame_bytes(self, sections: Sequence[Section], needed: Sequence[int]) -> int:
        return bytes_of(self._dtype) * sum(
            needed[cut] * math.prod(self._sections.sizes[cut]) * channels
            for cut in (section.stages.start for section in sections[1:])
            for _, channels in self._stages[cut].inputs
        )

    def _cost(self, sections: Sequence[Section], window: int) -> float:
        def cost_of(needed: Sequence[int]) -> float:
            computing = sum(section.cost_of(needed[section.stages.start :]) for section in sections)
            return computing + self._byte_cost * self._host_frame_bytes(sections, needed)

        first = cost_of(self._needed_lengths(range(window), self._sections.lengths))
        return first + (ceil_div(self._frames, window) - 1) * cost_of(self._most_needed(window))


@functools.lru_cache(maxsize=8)
def planner_for(program: Program, input_size: Extent, may_shed: bool) -> Planner:
    return Planner(program, input_size, may_shed)
