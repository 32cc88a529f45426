"""What the browser does to text between the canvas and the queue."""

import random
import re
from collections.abc import Callable
from typing import Any

from ...files.file_names import with_dates
from ..limits import MAX_NESTING

_COMMENT_START = re.compile(r"/\*|//")
_INNERMOST_CHOICE = re.compile(r"(?<!\\)\{((?:\\.|[^{}\\])*)(?:\}|\Z)", re.DOTALL)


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


def expand_file_name(text: str, widget_value: Callable[[str, str], Any]) -> str:
    """Fill in %date:yyyy-MM-dd% and %Node.widget%. `widget_value` gives None for what does not exist."""

    def replacement(match: re.Match[str]) -> str:
        parts = match[1].split(".")
        if len(parts) != 2:
            return with_dates(match[0])
        value = widget_value(*parts)
        if value is None:
            return match[0]
        return re.sub(
            r'[\x00-\x1f\x7f"*/:<>?\\|]', "_", (str(value).lower() if isinstance(value, bool) else str(value))[:255]
        )

    return re.sub(r"%([^%]+)%", replacement, text, count=MAX_NESTING)
