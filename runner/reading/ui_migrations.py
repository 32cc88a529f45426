"""Nodes whose values the browser works out with code of their own."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..catalog import NodeSpec


def custom_combo_values(saved: Sequence[Any]) -> dict[str, Any]:
    """It is saved as its choice, that choice's position (in newer files), and the options that the user typed."""
    choice, *rest = saved or [""]
    options = [value for value in rest if isinstance(value, str)] or [""]
    return {"choice": choice} | {f"option{number}": text for number, text in enumerate(options, 1)}


def custom_combo_index(inputs: Mapping[str, Any]) -> int:
    """Worked out last, since a subgraph's widget may change the choice."""
    options = [text for name, text in inputs.items() if name.startswith("option")]
    return options.index(inputs["choice"]) if inputs["choice"] in options else -1


def video_helper_values(spec: NodeSpec, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Video Helper Suite once had `force_size`, which said whether the custom width and height count."""
    values, declared = dict(saved), {item.name for item in spec.inputs}
    if "save_image" in values and "save_output" in declared:
        values.setdefault("save_output", values.pop("save_image"))
    if "force_size" in values and "force_size" not in declared:
        size = str(values.pop("force_size"))
        if "x" in size:
            values["custom_width"], values["custom_height"] = (int(side.replace("?", "0")) for side in size.split("x"))
        if size in ("Disabled", "Custom Height"):
            values["custom_width"] = 0
        if size in ("Disabled", "Custom Width"):
            values["custom_height"] = 0
    return values
