"""One stage on its way through the frames of one tile: when each frame is due. Subclasses compute it."""

import abc
import itertools
from collections.abc import Callable
from typing import NamedTuple

from ...errors import DecodeError
from ...kernels.conv.group_norm import Band
from ..network.stage import Stage
from .pool import Frame

Values = dict[str, Frame]
"""One frame's live values, by name."""
Reads = tuple[tuple[int, ...], ...]
"""For each value from which a frame is computed, the serials of the frames that are read."""


class Region(NamedTuple):
    """A part of a clip, at one stage's scale."""

    frames: range
    rows: range
    columns: range


class Place(NamedTuple):
    """What a stage is given and has to give in one tile, and where it gets room for that."""

    stage: Stage
    incoming: Region
    outgoing: Region
    new_frame: Callable[[], Frame]
    gathers: int = 1
    """It waits until it has this many frames, or the last."""
    band: Band | None = None
    """For a GroupNorm in one of several tiles. Its totals are those of the outgoing frames."""
    pair_start: int = 1
    """As in `Description.pair_starts`."""
    in_pairs: bool = False
    """As for a Section."""


def miscount(found: int, expected: int) -> DecodeError:
    return DecodeError(
        f"The engine lost count of its frames: a stage has {found} where {expected} are due. This is a fault in "
        "ComfyUI-Tacit; report it with the VAE, the clip's size and the budget. Until then, use ComfyUI's own VAE "
        "nodes without Accelerate VAE."
    )


class RunningStage(abc.ABC):
    """A stage that looks ahead runs late by as many frames, and the clip's last frame is repeated until it is done.

    So no call computes more frames than it is given, however many are outstanding at the end.
    """

    def __init__(self, place: Place) -> None:
        self._stage, self._new_frame, self._wanted = place.stage, place.new_frame, place.outgoing.frames
        self._position, self._end = place.incoming.frames.start, place.incoming.frames.stop
        self._origins = self._stage.origins_of(self._wanted)
        self._delay = self._frames_late()
        self._pending: list[Values] = []
        self._gathers, self._pair_start, self._in_pairs = place.gathers, place.pair_start, place.in_pairs
        self._gathered: list[Values] = []
        self._last_read: Reads = ()
        self._last_made: Values = {}

    def _frames_late(self) -> int:
        return self._stage.look_ahead

    @property
    def _is_done(self) -> bool:
        return self._position == self._origins.stop + self._delay

    def _ends_pair(self, frame: int) -> bool:
        return (frame - self._pair_start) % 2 == 1

    def shortfall(self, length: int) -> int:
        """1 if a chunk of this length has to lose a frame in order to end where a pair does, or else 0."""
        return int(self._in_pairs and length % 2 == 0 and self._ends_pair(self._position))

    def admitted(self, frames: list[Values]) -> list[Values]:
        """Given the frames that have come for this stage, those that it takes now, with the repeats at the end."""
        if self._gathers > 1:
            frames = self._gathered + frames
            left = min(len(frames), (len(frames) + self.shortfall(self._gathers)) % self._gathers)
            left *= self._position + len(frames) < self._end
            frames, self._gathered = frames[: len(frames) - left], frames[len(frames) - left :]
        if self._delay and self._position + len(frames) == self._end:
            return frames + frames[-1:] * (self._origins.stop + self._delay - self._end)
        return frames

    def __call__(self, frames: list[Values]) -> list[Values]:
        """Takes the next frames, and returns the wanted ones that they complete."""
        # A decode in small tiles is bound by this path, so it works on slices and not frame by frame.
        start, origins, stride = self._position, self._origins, self._stage.time_stride
        stop = self._position = start + len(frames)
        self._pending += self._kept(frames[max(0, origins.start - start) : max(0, origins.stop - start)])
        due = range(max(origins.start, start - self._delay), stop - self._delay)
        kept, self._pending = self._pending[: len(due)], self._pending[len(due) :]
        if len(kept) != len(due):
            raise miscount(len(kept), len(due))
        strided = slice(-due.start % stride, None, stride)
        results = self._compute(range(start, stop), frames, due[strided], kept[strided])
        if self._last_made and self._is_done:
            self._last_made = {}
        # A frame that splits may give more than is wanted, at either end.
        first = self._stage.frames_after(due.start)
        return results[max(0, self._wanted.start - first) : self._wanted.stop - first]

    def _kept(self, frames: list[Values]) -> list[Values]:
        """What is needed of frames once they are due."""
        return frames

    def _carried(self, values: Values) -> Values:
        return {name: values[name] for name in self._stage.carried}

    def _forget_last_frame(self) -> None:
        self._last_read, self._last_made = (), {}

    def _unless_repeated(
        self, origins: list[Values], read: Callable[[int], Reads], compute: Callable[[slice], list[Values]]
    ) -> list[Values]:
        """`compute` for runs of `origins`, except those that `read` the same frames as the one before them."""
        if not self._stage.reuses_frames:
            return compute(slice(None))
        reads = [self._last_read, *map(read, range(len(origins)))]
        self._last_read, results = reads[-1], list[Values]()
        for repeats, run in itertools.groupby(range(len(origins)), lambda index: reads[index] == reads[index + 1]):
            part = slice(len(results), len(results) + len(list(run)))
            if repeats:
                results += [self._carried(values) | self._last_made for values in origins[part]]
            else:
                self._last_made = {}
                results += compute(part)
                # Only then can the next frame repeat, and then the history leaves a slot free for this one.
                if all(len(set(serials)) == 1 for serials in reads[part.stop]):
                    self._last_made = {name: results[-1][name] for name in self._stage.outputs}
        return results

    @abc.abstractmethod
    def _compute(self, arriving: range, frames: list[Values], due: range, origins: list[Values]) -> list[Values]:
        """`frames` are the `arriving` ones, and `origins` what was kept of the `due` ones."""
