"""What the browser does to text between the canvas and the queue."""

import random
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from ..limits import MAX_NESTING

_COMMENT_START = re.compile(r"/\*|//")
_INNERMOST_CHOICE = re.compile(r"(?<!\\)\{((?:\\.|[^{}\\])*)(?:\}|\Z)", re.DOTALL)
_DATE_FIELDS = {"d": "day", "M": "month", "h": "hour", "m": "minute", "s": "second"}


def _without_comments(text: str) -> str:
    kept, position, last_close = [], 0, text.rfind("*/")
    for start in _COMMENT_START.finditer(text):
        if start.start() < position or (start[0] == "/*" and last_close < start.end()):
            continue
        kept.append(text[position : start.start()])
        end = text.find("*/", start.end()) + 2 if start[0] == "/*" else text.find("\n", start.end())
        position = len(text) if end < 0 else end
    return "".join(kept) + text[position:]


def expand_prompt(text: str) -> str:
    """Drop comments, and pick one side of each {this|that}."""
    text = _without_comments(text)
    for _ in range(MAX_NESTING):
        text, replaced = _INNERMOST_CHOICE.subn(lambda match: random.choice(re.split(r"(?<!\\)\|", match[1])), text)
        if not replaced:
            break
    return re.sub(r"\\(?=[{}|])", "", text)


def _date(pattern: str) -> str:
    now = datetime.now()

    def field(match: re.Match[str]) -> str:
        if match[0][0] == "y":
            return str(now.year)[-len(match[0]) :]
        return str(getattr(now, _DATE_FIELDS[match[0][0]])).zfill(len(match[0]))

    return re.sub(r"yyyy|yy|([dMhms])\1?", field, pattern)


def expand_file_name(text: str, widget_value: Callable[[str, str], Any]) -> str:
    """Fill in %date:yyyy-MM-dd% and %Node.widget%. `widget_value` gives None for what does not exist."""

    def replacement(match: re.Match[str]) -> str:
        parts = match[1].split(".")
        if len(parts) != 2:
            return _date(parts[0].removeprefix("date:")) if parts[0].startswith("date:") else match[0]
        value = widget_value(*parts)
        if value is None:
            return match[0]
        return re.sub(
            r'[\x00-\x1f\x7f"*/:<>?\\|]', "_", (str(value).lower() if isinstance(value, bool) else str(value))[:255]
        )

    return re.sub(r"%([^%]+)%", replacement, text, count=MAX_NESTING)
