"""Turns the value written for an input into the one that its node gets."""

import contextlib
import json
import math
from pathlib import PurePath
from typing import Any

from ..errors import InputError
from .catalog import COMBO, DYNAMIC_COMBO, InputSpec
from .graph import Untyped, suggestion

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_WRAPPED = "__value__"  # How the API format marks a list that is not a link.


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _parse_number(value: Any) -> int | float | None:
    if isinstance(value, str):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(value)
    return value if type(value) in (int, float) else None


def _number(spec: InputSpec, value: Any) -> int | float:
    number = _parse_number(value)
    if number is None or not abs(number) < 1e308:
        raise InputError(f"{_shown(value)} is not a number. Write one such as {spec.default}.")
    if spec.type == "INT" and number != int(number):
        raise InputError(f"{_shown(value)} is not a whole number. Round it.")
    low, high = spec.options.get("min", -math.inf), spec.options.get("max", math.inf)
    # The browser holds numbers as doubles, so it rounds the largest seed up.
    if not float(low) <= float(number) <= float(high):
        raise InputError(f"{number} is out of range. Use a value from {low} to {high}.")
    return int(min(number, high)) if spec.type == "INT" else number


def _boolean(value: Any) -> bool:
    if (known := _BOOLEANS.get(str(value).lower())) is None:
        raise InputError(f"{_shown(value)} is neither true nor false. Write one of those.")
    return known


def as_text(value: Any) -> str:
    if not isinstance(value, str) and type(value) not in (int, float):
        raise InputError(f"{_shown(value)} is not text. Put it in quotes.")
    return str(value)


def _choice(spec: InputSpec, value: Any) -> Any:
    choices = spec.choices
    # A workflow saved on Windows names files in subfolders with the other slash.
    spelling = str(value).replace("\\", "/")
    for choice in choices:
        if choice == value or str(choice).replace("\\", "/") == spelling:
            return choice
    is_file = isinstance(value, str) and PurePath(spelling).suffix[1:2].isalpha()
    # ComfyUI does not list these, and checks them itself when the graph is queued.
    is_annotated = spelling.endswith((" [input]", " [output]", " [temp]"))
    is_unlisted = "remote" in spec.options or (spec.takes_uploads and "/" in spelling) or not (choices or is_file)
    if is_annotated or is_unlisted or spec.options.get("multiselect"):
        return typed_by_looks(value)
    cause = f"there is no file {_shown(value)}" if is_file else f"{_shown(value)} is not a choice"
    advice = suggestion(spelling, choices) if choices else "Put it in the input or models folder."
    raise InputError(f"{cause}. {advice}")


def typed_by_looks(value: Any) -> Any:
    """For an input that declares no plain type: unquoted text means what it would in JSON."""
    if isinstance(value, dict):
        return {key: typed_by_looks(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed_by_looks(item) for item in value]
    if isinstance(value, Untyped):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(value), int | float):
                return parsed
        return str(value)
    return value


def checked_value(spec: InputSpec, value: Any) -> Any:
    """Raises InputError."""
    if isinstance(value, list):
        raise InputError(f"{_shown(value)} is not a link. Write a link as [node, 0], and put text in quotes.")
    if spec.type in ("INT", "FLOAT"):
        return _number(spec, value)
    if spec.type == "BOOLEAN":
        return _boolean(value)
    if spec.type == "STRING":
        return as_text(value)
    if spec.type in (COMBO, DYNAMIC_COMBO):
        return _choice(spec, value)
    if spec.type in ("IMAGE", "LATENT", "VAE", "MODEL", "CLIP", "CONDITIONING", "MASK", "AUDIO", "VIDEO", "TENSOR"):
        raise InputError(f"it takes a link to a {spec.type} output, not {_shown(value)}. Write it as [node, 0].")
    return typed_by_looks(value)


def wrapped(value: Any) -> Any:
    return {_WRAPPED: value} if isinstance(value, list) else value


def unwrapped(value: Any) -> Any:
    return value[_WRAPPED] if isinstance(value, dict) and _WRAPPED in value else value
