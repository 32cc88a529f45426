"""Newer browsers save a node's values twice: by position, and by name in `widgets_values_named`."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ...errors import InputError
from ...log import warn
from ..limits import MAX_PROBLEMS
from .ui_canvas import SavedNode
from .ui_widgets import CONTROL_MODES

Values = dict[str, Any]


def _warn_of_dropped(node: SavedNode, defaults: Values) -> None:
    named = node.named_values
    # Upload buttons, a seed's control and the single numbers of a box are the browser's own.
    expected = {"upload", *defaults, *(part for box in named.values() if isinstance(box, dict) for part in box)}
    dropped = [name for name in named if name not in expected and named[name] not in (None, "", *CONTROL_MODES)]
    # Such as a row of a LoRA list, which the node reads without declaring it.
    if needed := next((name for name in dropped if isinstance(named[name], dict)), None):
        raise InputError(f"only the browser knows its widget {needed}. Use Export (API).")
    for name in dropped[:MAX_PROBLEMS]:
        warn(f"{node} has no widget {name} in this version, so its value {named[name]!r:.80} is dropped.")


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
    _warn_of_dropped(node, defaults)
    known = {name: value for name, value in named.items() if name in defaults}
    if not node.values:
        return defaults | known
    if values := _in_place(named, by_position):
        _warn_of_conflict(node, [name for name in known if name in values and known[name] != values[name]], "the first")
        return values
    only_named = Counter(map(repr, named.values())) - Counter(map(repr, node.values))
    _warn_of_conflict(node, [name for name in known if repr(known[name]) in only_named], "the second")
    return defaults | known
