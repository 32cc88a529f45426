"""Which rows, columns and frames each stage must hold, so that a part of the result is exact.

Positions are absolute, in the whole clip at each stage's own scale. Every list has one entry for the input of each
stage, and a last one for the output of the last.
"""

import itertools
from collections.abc import Sequence

from ...kernels.conv.winograd_squares import SQUARE
from ...kernels.layout.frames import ceil_div, round_up
from .stage import Stage

# A pixel beyond any halo's reach of an edge.
_FAR = 2**20


def even_parts(length: int, count: int) -> list[range]:
    edges = [length * index // count for index in range(count + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def within(part: range, whole: range) -> slice:
    """Where `part` lies in a tensor that holds `whole`."""
    return slice(part.start - whole.start, part.stop - whole.start)


def _needed_pixels(stages: Sequence[Stage], wanted: range, side: int) -> list[range]:
    needed = [wanted]
    for stage in reversed(stages):
        start, stop, side = needed[-1].start, needed[-1].stop, side * stage.stride
        if stage.layer and stage.stride > 1:
            start, stop = (first * stage.stride - stage.layer.leading_padding for first in (start, stop - 1))
            stop += stage.layer.space_taps
        else:
            if stage.square_start is not None:
                start, stop = start - (start - stage.square_start) % SQUARE, stop + (stage.square_start - stop) % SQUARE
            reach = side if stage.reach_in_space is None else stage.reach_in_space
            start, stop = start - reach, stop + reach
        needed.append(range(max(0, start) // stage.scale, ceil_div(min(side, stop), stage.scale)))
        side //= stage.scale
    return needed[::-1]


def held_pixels(stages: Sequence[Stage], wanted: range, side: int) -> list[range]:
    """Along an axis that ends up `side` long.

    Stages pad a tile as they would the picture, which is right at its edge. At any other, wrong values creep in by each
    stage's reach. The halo is wide enough to take them, and every stage that can drops what is no longer needed.
    """
    first, *later = _needed_pixels(stages, wanted, side)
    held = [first]
    for stage, needed in zip(stages, later, strict=True):
        whole_squares = range(needed.start // stage.scale * stage.scale, round_up(needed.stop, stage.scale))
        held.append(whole_squares if stage.crops else held[-1])
    return held


def tile_parts(stages: Sequence[Stage], side: int, count: int) -> list[range]:
    """The outer tiles have a halo on one side only, so they take more, and all are about as large in memory."""
    if count < 3:
        return even_parts(side, count)
    spans = held_pixels(stages, range(_FAR, _FAR + 1), 2 * _FAR)
    scales = [round((span.start + span.stop) / _FAR / 2, 3) for span in spans]
    halo = (len(spans[scales.index(max(scales))]) / max(scales) - 1) / 2
    extra = min(int(halo + 0.5), side // count // 2)
    edges = [extra + part.stop for part in even_parts(side - 2 * extra, count)[:-1]]
    return list(itertools.starmap(range, itertools.pairwise([0, *edges, side])))


def needed_frames(stages: Sequence[Stage], wanted: range, lengths: Sequence[int]) -> list[range]:
    """`lengths` are the whole clip's."""
    needed = [wanted]
    for stage, length in reversed(list(zip(stages, lengths, strict=False))):
        origins = stage.origins_of(needed[-1])
        start = max(origins.start - stage.reach_in_time, min(origins.start, stage.skipped_frames))
        needed.append(range(start, min(origins.stop + stage.look_ahead, length)))
    return needed[::-1]
