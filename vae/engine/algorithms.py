"""The ways in which a decode may convolve."""

from ...errors import InputError, RouteError
from ...kernels.conv.method import ConvRoute
from ...kernels.conv.winograd import Winograd
from ...kernels.routes import trusted_winograd
from ...log import warn_once

ALGORITHMS = ("direct", "winograd")


def check_algorithm(name: str) -> None:
    if name not in ALGORITHMS:
        raise InputError(f"There is no algorithm {name!r}. Choose one of: {', '.join(ALGORITHMS)}.")


def winograd_for(route: ConvRoute, algorithm: str) -> Winograd | None:
    """The algorithm is only allowed, and never forced, so a route that lacks it still decodes."""
    check_algorithm(algorithm)
    try:
        return trusted_winograd(route) if algorithm == "winograd" else None
    except RouteError as reason:
        warn_once(f"Decoding by the direct algorithm, since winograd cannot run: {reason}.")
        return None
