"""A video network cut down to what it does with a clip's first frame."""

from dataclasses import replace

from .description import Description
from .recipes import Filters, last_time_tap
from .steps import Attention, Conv, FirstFrame, Shortcut, Step


def _starts_from_zeros(step: Step) -> bool:
    if not isinstance(step, Conv):
        return not (isinstance(step, Attention) and step.whole_clip)
    splits = step.frame_split > 1 and (step.first_frame is not FirstFrame.PASSES or step.source != step.target)
    return step.edges.time == "zeros" and not splits and (not step.shortcut or step.shortcut.time_edge == "zeros")


def _first_frame_filters(reader: Conv | Shortcut) -> Filters:
    return reader.first_frame if isinstance(reader.first_frame, Filters) else last_time_tap(reader.filters)


def _on_first_frame(step: Step) -> Step:
    if not isinstance(step, Conv):
        return step
    shortcut = step.shortcut and Shortcut(_first_frame_filters(step.shortcut), "zeros")
    return replace(step, filters=_first_frame_filters(step), first_frame=None, time_stride=1, shortcut=shortcut)


def has_form_for_stills(description: Description) -> bool:
    return not description.frames_are_independent and all(map(_starts_from_zeros, description.steps))


def for_stills(description: Description) -> Description:
    """It computes the same sums from a third of the weights, and its frames are independent."""
    steps = (step for step in description.steps if not (isinstance(step, Conv) and step.frame_split > 1))
    return replace(description, steps=tuple(map(_on_first_frame, steps)))
