"""Parses YAML into plain data. No tag builds an object, and no unquoted word changes type by its looks."""

from dataclasses import dataclass
from typing import Any

import yaml

from ...errors import InputError
from ..graph import Untyped
from ..limits import MAX_BYTES, MAX_NESTING, MAX_YAML_BYTES, TOO_DEEP, too_large

_BYTES_PER_VALUE = 64
_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAGS = {None, "!", *(f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "map", "seq"))}
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class _Value:
    """`size` and `depth` count each alias as a copy, as the JSON that is sent to ComfyUI will."""

    data: Any
    size: int = _BYTES_PER_VALUE
    depth: int = 0


def _error_at(event: Any, message: str) -> InputError:
    return InputError(f"line {event.start_mark.line + 1}: {message}")


class _Reader:
    def __init__(self, text: str) -> None:
        self._loader = _Loader(text)
        self._anchors: dict[str, _Value] = {}

    def documents(self) -> list[Any]:
        documents = []
        while self._loader.check_event():
            if isinstance(self._loader.get_event(), yaml.DocumentStartEvent):
                documents.append(self._value(0).data)
        return [document for document in documents if document is not None]

    def _value(self, level: int) -> _Value:
        event = self._loader.get_event()
        if level > MAX_NESTING:
            raise InputError(TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _error_at(event, f"*{event.anchor} must come after the whole of &{event.anchor}.")
            return self._anchors[event.anchor]
        if event.tag not in _PLAIN_TAGS:
            raise _error_at(event, f"the tag {event.tag} is not allowed. Write plain values.")
        value = self._scalar(event) if isinstance(event, yaml.ScalarEvent) else self._collection(event, level)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _scalar(self, event: yaml.ScalarEvent) -> _Value:
        text, size = event.value, _BYTES_PER_VALUE + len(event.value)
        if event.style or event.tag == "tag:yaml.org,2002:str":
            return _Value(text, size)
        return _Value(None if text in _NULLS else Untyped(text), size)

    def _collection(self, start: Any, level: int) -> _Value:
        whole, items = _Value(None), []
        while not isinstance(event := self._loader.peek_event(), yaml.CollectionEndEvent):
            item = self._value(level + 1)
            items.append((event, item.data))
            whole.size, whole.depth = whole.size + item.size, max(whole.depth, item.depth + 1)
            if whole.size > MAX_BYTES:
                raise InputError(f"with its aliases written out, {too_large(MAX_BYTES)}")
            if whole.depth > MAX_NESTING:
                raise InputError(TOO_DEEP)
        self._loader.get_event()
        whole.data = _mapping(items) if isinstance(start, yaml.MappingStartEvent) else [data for _, data in items]
        return whole


def _mapping(items: list[tuple[Any, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for (event, key), (_, value) in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, str):
            raise _error_at(event, "a key must be a name. Put it in quotes.")
        if key in own:
            raise _error_at(event, f"{key!r} appears twice. Rename or remove one.")
        if key != "<<":
            own[str(key)] = value
            continue
        for source in value if isinstance(value, list) else [value]:
            if not isinstance(source, dict):
                raise _error_at(event, "<< takes the alias of a mapping, such as *defaults.")
            merged |= {name: item for name, item in source.items() if name not in merged}
    return merged | own


def _fix_for(problem: str, lines: str) -> str:
    if "escape" in problem or "decimal number" in problem:
        return "Between double quotes a backslash starts an escape. Use single quotes, or / in a path."
    if "\t" in lines:
        return "Indent with spaces, not tabs."
    if "\xa0" in lines:
        return "It or the line before holds a no-break space, as text from a web page does. Type a plain space."
    return "Check the indentation and the space after each colon, and quote text with : or % in it."


def parse_yaml(text: str) -> Any:
    if len(text) > MAX_YAML_BYTES:
        raise InputError(too_large(MAX_YAML_BYTES))
    try:
        documents = _Reader(text).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        fix = _fix_for(error.problem or "", "".join(text.split("\n")[max(0, line - 1) : line + 1]))
        raise InputError(f"line {line + 1} is not valid YAML ({error.problem}). {fix}") from error
    except yaml.YAMLError as error:
        raise InputError("it holds control characters, so it is not JSON or YAML. Check the file.") from error
    if len(documents) > 1:
        raise InputError(f"it holds {len(documents)} YAML documents. Keep one workflow in a file.")
    return documents[0] if documents else None
