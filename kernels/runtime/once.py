"""Doing slow work once, however many threads ask for it."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from ...errors import RouteError

Result = TypeVar("Result")


class Once(Generic[Result]):
    """Like functools.cache, but a second thread waits for the first, and a RouteError is remembered too.

    Any other error, such as a full card or Cancel, may not recur, so the next call tries again.
    Keywords are hints for the call that does the work. They must not change its outcome.
    """

    def __init__(self, work: Callable[..., Result]) -> None:
        functools.update_wrapper(self, work)
        self._work = work
        self._outcomes: dict[Hashable, Result | RouteError] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def __call__(self, *arguments: Hashable, **hints: object) -> Result:
        outcome = self._outcomes.get(arguments)
        if outcome is not None and not isinstance(outcome, RouteError):  # Launches ask thousands of times a second.
            return outcome
        with self._locks.setdefault(arguments, threading.Lock()):
            if arguments not in self._outcomes:
                try:
                    self._outcomes[arguments] = self._work(*arguments, **hints)
                except RouteError as error:
                    # A copy, since the traceback would keep its callers' tensors alive.
                    self._outcomes[arguments] = type(error)(*error.args)
                    raise
            outcome = self._outcomes[arguments]
        if isinstance(outcome, RouteError):
            raise type(outcome)(*outcome.args)
        return outcome

    def forget(self) -> None:
        self._outcomes.clear()
