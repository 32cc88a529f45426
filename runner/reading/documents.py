"""Finds the workflow in a file: JSON or YAML in any Unicode encoding, or the one inside a PNG or a `.latent`."""

import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
from PIL import Image

from ...errors import InputError
from ..limits import MAX_BRACKETS, MAX_BYTES, MAX_NESTING, TOO_DEEP, too_large
from .yaml_text import parse_yaml

_VERSION_KEY, _VERSION = "tacit_workflow", "1"
_PNG_MAGIC = b"\x89PNG"
_MARKDOWN_FENCE = re.compile(r"```\w*(\r?\n.*)```", re.DOTALL)


@dataclass(frozen=True)
class Document:
    content: dict[str, Any]
    is_ui_format: bool = False
    is_handwritten: bool = False


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise InputError(f"{key!r} appears twice in one object. Rename or remove one.")
        mapping[key] = value
    return mapping


def _number(text: str) -> int | float:
    """To the browser 3.0 is 3, in an id too."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _check_nesting(data: Any) -> None:
    level = [data]
    for _ in range(MAX_NESTING + 1):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [child for group in groups for child in group]
    if level:
        raise InputError(TOO_DEEP)


def _parse_json(text: str) -> Any:
    if len(text) > MAX_BYTES:
        raise InputError(too_large(MAX_BYTES))
    if text.count("[") + text.count("{") > MAX_BRACKETS:
        raise InputError(
            f"it has more than the limit of {MAX_BRACKETS:,} opening brackets. Check that it is a workflow."
        )
    try:
        data = json.loads(text, object_pairs_hook=_without_duplicates, parse_float=_number, strict=False)
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            raise InputError(f"the JSON is cut off at line {error.lineno}. Save or download it again.") from error
        raise InputError(
            f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}, at "
            f"{text[error.pos : error.pos + 12]!r}). JSON needs straight double quotes and doubled backslashes, and "
            "allows no comment or trailing comma."
        ) from error
    except ValueError as error:
        raise InputError("it holds a number with thousands of digits. Check that it is a workflow.") from error
    _check_nesting(data)
    return data


def _decode(content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        if b"\0" in content:
            raise InputError("it is not JSON, YAML, a PNG or a .latent. Save the workflow from ComfyUI.") from error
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
            return _classified(_parse_json(text), is_handwritten=False)
        except InputError as error:
            if suffix not in (".yaml", ".yml") or not isinstance(error.__cause__, json.JSONDecodeError):
                raise
    return _classified(parse_yaml(text), is_handwritten=True)


def _png_texts(path: Path) -> Mapping[Any, Any]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path, formats=["PNG"]) as image:
                # Text after the pixels costs decoding them, and ComfyUI writes its own before.
                return image.info if {"prompt", "workflow"} & image.info.keys() else getattr(image, "text", {})
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"it is a damaged or oversized PNG ({error}). Save or download it again.") from error


def _safetensors_texts(path: Path) -> Mapping[str, str]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise InputError(f"it is a cut-off or damaged safetensors file ({error}). Copy it again.") from error


def _embedded(texts: Mapping[str, str], otherwise: str) -> Document:
    # "prompt" is what really ran; "workflow" is how the canvas looked.
    if text := texts.get("prompt") or texts.get("workflow"):
        return _classified(_parse_json(text), is_handwritten=False)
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
        if content.startswith(_PNG_MAGIC):
            return _embedded(_png_texts(path), "Editors and websites remove it, so use the PNG as ComfyUI saved it.")
        if content[4:9] == b"\0\0\0\0{":
            return _embedded(_safetensors_texts(path), "To decode a latent, use `tacit decode`.")
        if len(content) > MAX_BYTES:
            raise InputError(too_large(MAX_BYTES))
        return _from_text(_decode(content), path.suffix.lower())
    except OSError as error:
        cause = "it is a folder; name the workflow in it" if path.is_dir() else error.strerror
        raise InputError(f"Cannot read {path}: {cause}.") from error
    except InputError as error:
        raise InputError(f"Cannot read {path}: {error}") from error
