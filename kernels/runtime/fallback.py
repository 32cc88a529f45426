"""Trying routes in order until one works. Convolutions, products and the warm-up all step down through here."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ...errors import RouteError, UnsuitedRouteError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Outcome(Generic[Result]):
    result: Result | None
    route: str | None
    """Both are None if no route worked."""
    faults: dict[str, str]
    """The cause for each earlier route that is broken."""
    unsuited: dict[str, str]
    """The reason for each earlier route that is not meant for this card or problem."""


def first_working(routes: Iterable[str], attempt: Callable[[str], Result]) -> Outcome[Result]:
    """A RouteError from `attempt` moves on to the next route. Any other error is the caller's."""
    # Only the text is kept, since a traceback would keep the failed attempt's tensors alive.
    faults: dict[str, str] = {}
    unsuited: dict[str, str] = {}
    for route in routes:
        try:
            return Outcome(attempt(route), route, faults, unsuited)
        except RouteError as reason:
            (unsuited if isinstance(reason, UnsuitedRouteError) else faults)[route] = str(reason)
    return Outcome(None, None, faults, unsuited)


def forced_route_error(route: str, reason: RouteError) -> RouteError:
    """A route that the user has named never steps down."""
    return type(reason)(f"Route {route} cannot run: {reason}. Route auto picks one that can.")
