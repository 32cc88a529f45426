"""The ways in which a decode may convolve."""

from ..errors import InputError

ALGORITHMS = ("direct", "winograd")


def check_algorithm(name: str) -> None:
    if name not in ALGORITHMS:
        raise InputError(f"There is no algorithm {name!r}. Choose one of: {', '.join(ALGORITHMS)}.")
