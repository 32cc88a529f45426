"""What each kind of node takes and gives, read from the form in which ComfyUI's /object_info states it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .graph import nearest

COMBO, DYNAMIC_COMBO, GROWING = "COMBO", "COMFY_DYNAMICCOMBO_V3", "COMFY_AUTOGROW_V3"
_ANY_TYPES = {"*", "", "COMFY_MATCHTYPE_V3"}
# The types that the browser shows as a widget, which takes a place in a saved node's list of values.
_WIDGET_TYPES = {
    *("INT", "FLOAT", "BOOLEAN", "STRING", COMBO, DYNAMIC_COMBO, "MARKDOWN", "TEXTAREA", "COLOR", "COLORS"),
    *("BOUNDING_BOX", "BOUNDING_BOXES", "CURVE", "RANGE", "IMAGECOMPARE", "LOAD_3D", "WEBCAM", "AUDIO_RECORD"),
}
_BLANKS = {"INT": 0, "FLOAT": 0, "BOOLEAN": False, "STRING": "", "LOAD_3D": "", "IMAGECOMPARE": ["", ""]}

ValueCheck = Callable[[Any], str | None]
"""Says what is wrong with a value, if anything."""


def types_match(given: Any, wanted: Any) -> bool:
    given, wanted = ({name.strip() for name in _type_name(kind).split(",")} for kind in (given, wanted))
    return bool(given & wanted or (given | wanted) & _ANY_TYPES)


def _type_name(kind: Any) -> str:
    return COMBO if isinstance(kind, list | tuple) else str(kind)


@dataclass(frozen=True)
class InputSpec:
    name: str
    type: str
    required: bool
    options: Mapping[str, Any]

    @property
    def widget_type(self) -> str | None:
        kind = self.options.get("widgetType") or (self.type if self.type in _WIDGET_TYPES else None)
        return None if self.options.get("forceInput") else kind

    @property
    def choices(self) -> list[Any]:
        choices = self.options.get("options") or []
        return [choice["key"] for choice in choices] if self.type == DYNAMIC_COMBO else list(choices)

    @property
    def default(self) -> Any:
        """The value of a new widget."""
        return self.options.get("default", next(iter(self.choices), _BLANKS.get(self.widget_type or "")))

    @property
    def takes_uploads(self) -> bool:
        return any(value for key, value in self.options.items() if key.endswith("_upload"))

    def revealed_by(self, value: Any) -> list["InputSpec"]:
        """The further inputs that a dynamic combo has while it is set to `value`."""
        chosen = [] if self.type != DYNAMIC_COMBO else [c for c in self.options["options"] if c["key"] == value]
        return _inputs_of(chosen[0]["inputs"], f"{self.name}.") if chosen else []


def _inputs_of(declared: Mapping[str, Any], prefix: str = "") -> list[InputSpec]:
    inputs = []
    for group in ("required", "optional"):
        for name, (kind, *rest) in (declared.get(group) or {}).items():
            options = dict(rest[0]) if rest and isinstance(rest[0], Mapping) else {}
            if isinstance(kind, list | tuple):
                options["options"] = kind
            inputs.append(InputSpec(prefix + name, _type_name(kind), group == "required", options))
    return inputs


@dataclass(frozen=True)
class NodeSpec:
    display_name: str | None
    """ComfyUI gives None for a node that declares none."""
    inputs: Sequence[InputSpec]
    output_types: Sequence[str]
    output_names: Sequence[str]
    is_output: bool
    checks: Mapping[str, ValueCheck] = field(default_factory=dict)
    """By input. Each takes the place of that input's declared choices."""
    can_show_text: bool = False
    """A node that asks for its own id can send text to its place on the canvas."""

    @classmethod
    def from_info(cls, info: Mapping[str, Any], checks: Mapping[str, ValueCheck]) -> "NodeSpec":
        types = [_type_name(kind) for kind in info["output"]]
        names = [str(name) for name in info.get("output_name") or types]
        inputs, can_show_text = _inputs_of(info["input"]), "unique_id" in (info["input"].get("hidden") or {})
        return cls(info.get("display_name"), inputs, types, names, info["output_node"], checks, can_show_text)

    def inputs_given(self, values: Mapping[str, Any]) -> dict[str, InputSpec]:
        """The declared inputs, and those that `values` reveal."""
        inputs = list(self.inputs)
        for spec in inputs:  # It grows while it is read.
            inputs += spec.revealed_by(values.get(spec.name))
        return {spec.name: spec for spec in inputs}


class Catalog:
    """Describes a node only when asked, since a description may list a whole folder."""

    def __init__(self, names: Collection[str], describe: Callable[[str], NodeSpec], advice: str) -> None:
        """`advice` says what to do about a node that is not among `names`."""
        self._names, self._describe, self._advice = names, describe, advice
        self._specs: dict[str, NodeSpec] = {}

    def __contains__(self, class_type: str) -> bool:
        return class_type in self._names

    def __getitem__(self, class_type: str) -> NodeSpec:
        if class_type not in self._specs:
            self._specs[class_type] = self._describe(class_type)
        return self._specs[class_type]

    def why_unknown(self, class_type: str) -> str:
        match = nearest(class_type, self._names)
        return f"{self._advice}{f' The nearest name is {match}.' if match else ''}"
