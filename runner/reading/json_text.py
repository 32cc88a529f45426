"""Reads JSON as the browser does, within the limits."""

import json
from typing import Any

from ...errors import InputError
from ..limits import MAX_BYTES, MAX_MARKS, MAX_NESTING, TOO_DEEP, too_large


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


def parse_json(text: str) -> Any:
    if len(text) > MAX_BYTES:
        raise InputError(too_large(MAX_BYTES))
    if sum(map(text.count, "[{,")) > MAX_MARKS:
        raise InputError(
            f"it has more than the limit of {MAX_MARKS:,} opening brackets and commas. Check that it is a workflow."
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
