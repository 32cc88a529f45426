"""Memory budgets as users give them and read them."""

import math
import numbers
import re

from ..errors import BudgetError, InputError
from .planner.plan import Planner

MIB, GIB = 2**20, 2**30

# Cards are sold in binary units, whichever way they are spelt.
_UNITS = {"k": 2**10, "m": MIB, "g": GIB, "t": 2**40}


def parse_size(text: str) -> int:
    """Bytes, from text such as 2GiB, 1.5 GB or 750M."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt])(?:i?b)?\s*", text, re.IGNORECASE | re.ASCII)
    size = float(match[1]) * _UNITS[match[2].lower()] if match else 0
    if not 0 < size < math.inf:
        raise InputError(f"{text!r} is no size. Give a number above 0 and a unit, such as 2GiB, 1.5GiB or 750MiB.")
    return math.ceil(size)


def from_gibibytes(budget: float) -> int | None:
    """A node's input, in which 0 means no budget. A linked input is not held to the widget's range."""
    if not 0 <= budget * GIB < math.inf:
        raise InputError(f"{budget} is no vram_budget. Give a size in GiB, or 0 to use what is free.")
    return math.ceil(budget * GIB) or None


def size_text(size: float) -> str:
    """Rounded up, so that a minimum can be typed in as it reads."""
    return f"{math.ceil(100 * size / GIB) / 100:g} GiB"


def check_budget(budget: object, planner: Planner, task: str, widget: str = "") -> None:
    if budget is None:
        return
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or math.isnan(budget):
        raise InputError(f"vram_budget must be a number of bytes, such as 2 * 2**30, or None; not {budget!r}.")
    if not planner.allows(float(budget)):
        least = planner.least_budget
        if widget:
            raise BudgetError(
                f"{widget} is {float(budget) / GIB:.3g} GiB, but {task} needs at least {size_text(least)}, "
                "weights included. Raise it to that, or set it to 0 to use what is free."
            )
        raise BudgetError(
            f"The VRAM budget of {budget:,.0f} bytes is too small: {task} needs at least {size_text(least)} "
            f"({least:,} bytes), weights included. Raise the budget, or give none to use what is free."
        )
