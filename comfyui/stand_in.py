"""Lets the headless runner answer the calls that nodes make to ComfyUI."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_stand_in: ContextVar[object | None] = ContextVar("stand_in", default=None)


@contextlib.contextmanager
def standing_in(host: object) -> Iterator[None]:
    token = _stand_in.set(host)
    try:
        yield
    finally:
        _stand_in.reset(token)


def replaceable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """While a host stands in, its method of the same name is called instead."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        host = _stand_in.get()
        return (function if host is None else getattr(host, function.__name__))(*args, **kwargs)

    return call
