"""Gives names to the values of a node in the UI format, which saves them by position."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import InputError
from ..catalog import COMBO, InputSpec, NodeSpec

CONTROL_MODES = ("fixed", "increment", "decrement", "randomize", "increment-wrap")
_BUTTONS_OF_3D_LOADERS = ("upload3dmodel", "uploadExtraResources", "clear")
_FIX = "Open the workflow in ComfyUI, check this node, and save it again or use Export (API)."


def _control_values(spec: InputSpec) -> int:
    """How many values after this widget's own belong to its "control after generate"."""
    is_seed = spec.widget_type == "INT" and spec.name in ("seed", "noise_seed")
    if not spec.options.get("control_after_generate", is_seed):
        return 0
    return 2 if spec.widget_type == COMBO else 1


def _take(specs: Sequence[InputSpec], saved: deque[Any], values: dict[str, Any]) -> None:
    for spec in specs:
        if not spec.widget_type:
            continue
        while spec.widget_type == "LOAD_3D" and saved and saved[0] in _BUTTONS_OF_3D_LOADERS:
            saved.popleft()
        # A widget that the node gained after the file was saved keeps its default.
        values[spec.name] = saved.popleft() if saved else spec.default
        if spec.widget_type == "IMAGECOMPARE":  # Older files hold the addresses of the pictures that it last showed.
            values[spec.name] = spec.default
        controls = [saved.popleft() for _ in range(min(_control_values(spec), len(saved)))]
        if controls and controls[0] not in CONTROL_MODES and not isinstance(controls[0], bool | None):
            raise InputError(
                f"the value after {spec.name} is {controls[0]!r}, where its control mode belongs, so the rest would "
                f"be shifted. {_FIX}"
            )
        if spec.widget_type == "BOUNDING_BOX":  # Its four numbers are saved again, one by one.
            for _ in range(4):
                if saved and isinstance(saved[0], int | float):
                    saved.popleft()
        _take(spec.revealed_by(values[spec.name]), saved, values)


def _without_forced_inputs(spec: NodeSpec, saved: list[Any]) -> list[Any]:
    """Older browsers also saved a value for each input that can only be linked."""
    is_forced = [
        not item.widget_type
        for item in spec.inputs
        if item.widget_type or item.options.get("forceInput")
        for _ in range(1 + _control_values(item))
    ]
    if len(is_forced) != len(saved):
        return saved
    return [value for value, forced in zip(saved, is_forced, strict=True) if not forced]


def _check_saved_names(spec: NodeSpec, values: Mapping[str, Any], saved_names: Sequence[str]) -> None:
    known = spec.inputs_given(values)
    for name in saved_names:
        if name not in known and name not in ("upload", "audioUI") and (values or not spec.is_output):
            raise InputError(f"it was saved with a widget {name} that this version of the node lacks. {_FIX}")


def default_values(spec: NodeSpec, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Of each widget that the node has once `chosen` is set."""
    inputs = list(spec.inputs)
    for item in inputs:  # It grows while it is read.
        inputs += item.revealed_by(chosen.get(item.name, item.default))
    return {item.name: item.default for item in inputs if item.widget_type}


def positional_values(spec: NodeSpec, saved: Any, saved_names: Sequence[str]) -> dict[str, Any]:
    """`saved_names` are those of its widgets that the file names. Raises InputError rather than guess."""
    values: dict[str, Any] = {}
    remaining = deque(_without_forced_inputs(spec, list(saved or [])))
    _take(spec.inputs, remaining, values)
    _check_saved_names(spec, values, saved_names)
    # The browser adds widgets of its own at the end: upload buttons, and the text that a node shows.
    shows_text = spec.is_output or (spec.can_show_text and all(isinstance(value, str) for value in remaining))
    has_own_widgets = any(item.takes_uploads for item in spec.inputs) or (shows_text and not values)
    if not has_own_widgets and any(value not in (None, "") for value in remaining):
        raise InputError(
            f"it has {len(saved)} saved values and {len(saved) - len(remaining)} places for them, so they may be "
            f"shifted. {_FIX}"
        )
    return values
