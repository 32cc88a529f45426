"""Reads the shapes, strides and padding that users type into text widgets."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ..errors import InputError

Pairs = tuple[tuple[int, int], ...]

# Chinese and Japanese keyboards type the full-width forms. NFKC would also turn 3² into 32.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3001: ",", 0xD7: "x", 0x200B: "", 0xFEFF: ""}
_QUOTES = "\"'\u2018\u2019\u201c\u201d"
_AXES = ("time", "height", "width")


def _tidy(text: object) -> str:
    return str(text).translate(_TO_ASCII).strip().strip(_QUOTES).strip().lower()


def _items(text: object) -> list[Any] | None:
    """The whole numbers in `text`, with inner brackets as lists. None if it holds anything else."""
    tidy = _tidy(text).removeprefix("torch.size").replace("(", "[").replace(")", "]")
    tidy = re.sub(r"\s", "", re.sub(r"(?<=[\d\]])\s+(?=[\d\[])", ",", tidy))
    # Only one kind of separator, or 720x1,280 would be three numbers.
    if "," not in tidy:
        tidy = re.sub(r"[x*;]", ",", tidy)
    if not re.fullmatch(r"[0-9,\[\]]+", tidy):
        return None
    try:
        # Python writes (3,), but a comma at the very end means that a number is missing.
        items = json.loads("[" + re.sub(r"(?<=[\d\]]),\]", "]", tidy) + "]")
    except (ValueError, RecursionError):
        return None
    while len(items) == 1 and isinstance(items[0], list):
        items = items[0]
    return items or None


def _are_positive(items: list[Any]) -> bool:
    return all(isinstance(item, int) and item > 0 for item in items)


def _axis_names(axes: int) -> str:
    return ", ".join(_AXES[-axes:])


def parse_shape(text: object) -> tuple[int, ...]:
    items = _items(text)
    if items is None or not _are_positive(items):
        raise InputError(
            f"The shape {text!r} is not a list of whole numbers from 1 up. Write it as 1,16,8,32,32 or 1x16x8x32x32."
        )
    return tuple(items)


def parse_per_axis(name: str, text: object, axes: int) -> tuple[int, ...]:
    """A stride or dilation, for each of `axes` axes."""
    items = _items(text)
    if items is None or not _are_positive(items) or len(items) not in (1, axes):
        raise InputError(
            f"The {name} {text!r} is not one whole number from 1 up, or {axes} of them ({_axis_names(axes)}). "
            f"Write it as 1 or as {','.join('122'[-axes:])}."
        )
    return tuple(items * (axes // len(items)))


def _as_pair(item: Any) -> tuple[int, int] | None:
    pair = [item, item] if isinstance(item, int) else item
    return (pair[0], pair[1]) if len(pair) == 2 and all(isinstance(side, int) for side in pair) else None


def parse_padding(text: object, kernel: Sequence[int], dilation: Sequence[int]) -> str | Pairs:
    """Either "same" or "valid", or (before, after) for each axis of the kernel."""
    word, axes = _tidy(text), len(kernel)
    if word in ("same", "valid"):
        return word
    if word == "causal":
        if axes < len(_AXES):
            raise InputError("Causal padding needs a time axis, and a 4-D weight has none. Use same.")
        time, *space = (step * (taps - 1) for taps, step in zip(kernel, dilation, strict=True))
        return ((time, 0), *((total // 2, total - total // 2) for total in space))

    items = _items(text) or []
    pairs = [pair for pair in map(_as_pair, items * axes if len(items) == 1 else items) if pair]
    if len(pairs) != axes or len(items) not in (1, axes):
        raise InputError(
            f"The padding {text!r} is not same, valid, causal, one whole number from 0 up, or {axes} of them "
            f"({_axis_names(axes)}). For uneven padding give each axis a (before, after) pair, "
            f"as in (2,0){',(1,1)' * (axes - 1)}."
        )
    return tuple(pairs)
