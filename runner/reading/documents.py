"""Finds the workflow in a file: JSON or YAML in any Unicode encoding, or the one inside a file that ComfyUI saved."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..limits import MAX_BYTES, abridged, too_large
from .embedded import embedded_texts, is_safetensors
from .json_text import parse_json
from .yaml_text import parse_yaml

_VERSION_KEY, _VERSION = "tacit_workflow", "1"
# "prompt" is what really ran; "workflow" is how the canvas looked.
_EMBEDDED_KEYS = ("prompt", "workflow")
_MARKDOWN_FENCE = re.compile(r"```\w*(\r?\n.*)```", re.DOTALL)


@dataclass(frozen=True)
class Document:
    content: dict[str, Any]
    is_ui_format: bool = False
    is_handwritten: bool = False


def _decode(content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        if b"\0" in content:
            raise InputError(
                "it is not JSON, YAML or a kind of file that holds a workflow. Save the workflow from ComfyUI."
            ) from error
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from error


def _from_text(text: str, suffix: str) -> Document:
    if fenced := _MARKDOWN_FENCE.fullmatch(text.strip()):  # As copied from a chat or a forum.
        text = fenced[1]
    start = text.lstrip()[:40].lower()
    if not start:
        raise InputError("it is empty. Save or download it again.")
    if start.startswith("version https://git-lfs"):
        raise InputError("it is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if start.startswith(("<!", "<html", "<?xml")):
        raise InputError("it is an HTML page, saved in place of the download. Use the link to the raw file.")
    if suffix == ".json" or start.startswith("{"):
        try:
            return _classified(parse_json(text), is_handwritten=False)
        except InputError as error:
            if suffix not in (".yaml", ".yml") or not isinstance(error.__cause__, json.JSONDecodeError):
                raise
    return _classified(parse_yaml(text), is_handwritten=True)


def _embedded(texts: Mapping[str, Any], otherwise: str) -> Document:
    # Video Helper Suite once put both texts into one tag.
    if not texts.keys() & _EMBEDDED_KEYS and str(texts.get("comment")).startswith("{"):
        texts = parse_json(texts["comment"])
    for key in _EMBEDDED_KEYS:
        data = texts.get(key)
        for _ in range(2):  # Some savers encode it twice.
            data = parse_json(data) if data and isinstance(data, str) else data
        if data:
            return _classified(data, is_handwritten=False)
    raise InputError(f"it holds no workflow. {otherwise}")


def _classified(data: Any, is_handwritten: bool) -> Document:
    if not isinstance(data, dict) or not data:
        raise InputError("it is not a workflow. Use a file from ComfyUI's Save or Export (API), or a YAML graph.")
    if _VERSION_KEY in data:
        if str(data[_VERSION_KEY]) not in (_VERSION, f"{_VERSION}.0"):
            raise InputError(
                f"it has {_VERSION_KEY}: {data[_VERSION_KEY]}, and this Tacit reads version {_VERSION}. Update Tacit."
            )
        if not isinstance(data.get("nodes"), dict):
            raise InputError("it needs `nodes:`, and under that each node's name, class_type and inputs.")
        if extra := [key for key in data if key not in (_VERSION_KEY, "nodes") and not key.startswith("x-")]:
            raise InputError(f"{extra[0]!r} is outside `nodes:`. Indent it, or start its name with x- to ignore it.")
        return Document(data["nodes"], is_handwritten=True)
    if isinstance(data.get("nodes"), list):
        if is_handwritten:
            raise InputError("its nodes are a list. Write each as `name:`, with its class_type and inputs below.")
        return Document(data, is_ui_format=True)
    for wrapper in ("prompt", "nodes"):  # The body of a request to /prompt, or YAML without its version.
        inner = data.get(wrapper)
        if isinstance(inner, dict) and "class_type" not in inner:
            return Document(inner, is_handwritten=is_handwritten)
    return Document(data, is_handwritten=is_handwritten)


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if (texts := embedded_texts(path, content)) is not None:
            removed = "Editors and websites remove it, so use the file as ComfyUI saved it."
            return _embedded(texts, "To decode a latent, use `tacit decode`." if is_safetensors(content) else removed)
        if len(content) > MAX_BYTES:
            raise InputError(too_large(MAX_BYTES))
        return _from_text(_decode(content), path.suffix.lower())
    except OSError as error:
        cause = "it is a folder; name the workflow in it" if path.is_dir() else error.strerror
        raise InputError(f"Cannot read {path}: {cause}.") from error
    except InputError as error:
        raise InputError(f"Cannot read {path}: {abridged(str(error))}") from error
