"""Which rows, columns and frames each stage must hold, so that a part of the result is exact.

Positions are absolute, in the whole clip at each stage's own scale. Every list has one entry for the input of each
stage, and a last one for the output of the last.
"""

import itertools
from collections.abc import Sequence

from ..kernels.frames import ceil_div, round_up
from .steps import Stage


def even_parts(length: int, count: int) -> list[range]:
    edges = [length * index // count for index in range(count + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def within(part: range, whole: range) -> slice:
    """Where `part` lies in a tensor that holds `whole`."""
    return slice(part.start - whole.start, part.stop - whole.start)


def _needed_pixels(stages: Sequence[Stage], wanted: range, side: int) -> list[range]:
    needed = [wanted]
    for stage in reversed(stages):
        reach = side if stage.reach_in_space is None else stage.reach_in_space
        start, stop = max(0, needed[-1].start - reach), min(side, needed[-1].stop + reach)
        needed.append(range(start // stage.scale, ceil_div(stop, stage.scale)))
        side //= stage.scale
    return needed[::-1]


def held_pixels(stages: Sequence[Stage], wanted: range, side: int) -> list[range]:
    """Along an axis that ends up `side` long.

    Stages pad a tile with zeros, which is right at the picture's edge. At any other edge, wrong values creep in by each
    stage's reach. The halo is wide enough to take them, and every stage that can drops what is no longer needed.
    """
    first, *later = _needed_pixels(stages, wanted, side)
    held = [first]
    for stage, needed in zip(stages, later, strict=True):
        whole_squares = range(needed.start // stage.scale * stage.scale, round_up(needed.stop, stage.scale))
        held.append(whole_squares if stage.crops else held[-1])
    return held


def needed_frames(stages: Sequence[Stage], wanted: range) -> list[range]:
    needed = [wanted]
    for stage in reversed(stages):
        first, last = stage.origin_of(needed[-1][0]), stage.origin_of(needed[-1][-1])
        # A skipped frame is in no later frame's history.
        needed.append(range(max(first - stage.reach_in_time, min(first, stage.skipped_frames)), last + 1))
    return needed[::-1]
