"""The algorithms that a caller can name."""

from ..errors import InputError

ALGORITHMS = ("auto", "direct", "winograd")


def check_algorithm(name: str) -> None:
    if name not in ALGORITHMS:
        raise InputError(f"There is no algorithm {name!r}. Choose one of: {', '.join(ALGORITHMS)}.")
