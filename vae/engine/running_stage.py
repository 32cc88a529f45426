"""One stage on its way through the frames of one tile: when each frame is due. Subclasses compute it."""

import abc
from collections.abc import Callable
from typing import NamedTuple

from ...errors import DecodeError
from ..network.stage import Stage
from .pool import Frame

Values = dict[str, Frame]
"""One frame's live values, by name."""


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


def miscount(found: int, expected: int) -> DecodeError:
    return DecodeError(
        f"The decoder lost count of its frames: a stage has {found} where {expected} are due. This is a fault in "
        "ComfyUI-Tacit; report it with the VAE, the latent's size and the budget. Until then, use ComfyUI's VAE "
        "Decode without Accelerate VAE."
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

    def _frames_late(self) -> int:
        return self._stage.look_ahead

    @property
    def _is_done(self) -> bool:
        return self._position == self._origins.stop + self._delay

    def lengthened(self, frames: list[Values]) -> list[Values]:
        """All the frames that wait for this stage, with the repeats if they are its last."""
        if self._delay and self._position + len(frames) == self._end:
            return frames + frames[-1:] * (self._origins.stop + self._delay - self._end)
        return frames

    def __call__(self, frames: list[Values]) -> list[Values]:
        """Takes the next frames, and returns the wanted ones that they complete."""
        # A decode in small tiles is bound by this path, so it works on slices and not frame by frame.
        start, origins, source = self._position, self._origins, self._stage.step.source
        stop = self._position = start + len(frames)
        self._pending += self._kept(frames[max(0, origins.start - start) : max(0, origins.stop - start)])
        due = range(max(origins.start, start - self._delay), stop - self._delay)
        kept, self._pending = self._pending[: len(due)], self._pending[len(due) :]
        if len(kept) != len(due):
            raise miscount(len(kept), len(due))
        results = self._compute(range(start, stop), [values[source] for values in frames], due, kept)
        # A frame that splits may give more than is wanted, at either end.
        first = self._stage.frames_after(due.start)
        return results[max(0, self._wanted.start - first) : self._wanted.stop - first]

    def _kept(self, frames: list[Values]) -> list[Values]:
        """What is needed of frames once they are due."""
        return frames

    def _carried(self, values: Values) -> Values:
        return {name: values[name] for name in self._stage.carried}

    @abc.abstractmethod
    def _compute(self, arriving: range, sources: list[Frame], due: range, origins: list[Values]) -> list[Values]:
        """`sources` are the step's input for the `arriving` frames, and `origins` what was kept of the `due` ones."""
