"""Newer browsers save a node's values twice: by position, and by name in `widgets_values_named`."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ...errors import InputError
from ...log import warn
from .ui_canvas import SavedNode
from .ui_widgets import CONTROL_MODES

Values = dict[str, Any]


def _is_the_browsers_own(name: str, value: Any, values: Values) -> bool:
    """An upload button, a seed's control, or one number of a box."""
    is_part = any(isinstance(whole, Mapping) and name in whole for whole in values.values())
    return is_part or name == "upload" or value in (None, "", *CONTROL_MODES)


def _in_place(named: Values, by_position: Callable[[], Values]) -> Values | None:
    """The values by position, if the names show that the node's widgets were where they are now."""
    try:
        values = by_position()
    except InputError:
        return None
    order = [name for name, value in named.items() if name in values or value not in CONTROL_MODES]
    return values if all(then == now for then, now in zip(order, values, strict=False)) else None


def _warn_of_conflict(node: SavedNode, names: list[str], winner: str) -> None:
    if names:
        warn(
            f"{node} was saved with one {', '.join(names[:5])} in widgets_values and another in widgets_values_named. "
            f"The run uses {winner}. To settle it, open the workflow in ComfyUI and save it again."
        )


def reconciled(node: SavedNode, defaults: Values, by_position: Callable[[], Values]) -> Values:
    """`defaults` has each of the node's widgets. Positions that fit come first, as they do in the browser."""
    named = node.named_values
    if not named:
        return by_position()
    for name, value in named.items():
        if name in defaults or _is_the_browsers_own(name, value, named):
            continue
        if isinstance(value, dict):  # Such as a row of a LoRA list, which the node reads without declaring it.
            raise InputError(f"only the browser knows its widget {name}. Use Export (API).")
        warn(f"{node} has no widget {name} in this version, so its value {value!r:.80} is dropped.")
    known = {name: value for name, value in named.items() if name in defaults}
    if not node.values:
        return defaults | known
    if values := _in_place(named, by_position):
        _warn_of_conflict(node, [name for name in known if name in values and known[name] != values[name]], "the first")
        return values
    only_named = Counter(map(repr, named.values())) - Counter(map(repr, node.values))
    _warn_of_conflict(node, [name for name in known if repr(known[name]) in only_named], "the second")
    return defaults | known
