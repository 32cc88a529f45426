"""What a batch is made of: items, a worker that does them, and how each turned out."""

import abc
import errno
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import TacitError
from ...kernels.runtime.cuda_errors import killed_the_context


@dataclass(frozen=True)
class Item:
    source: Any
    """Its text names the input."""
    destination: Any
    folder: Path
    """Where it is written."""
    existing: str | None
    """The whole output that an earlier run left."""


def is_finished(output: Path) -> bool:
    """A power cut can leave a file with its name and no contents. A name that cannot be is its own item's failure."""
    return os.path.isfile(output) and os.path.getsize(output) > 0


class Written(NamedTuple):
    output: str
    how: str


class Worker(abc.ABC):
    """Holds the VAE. A command makes one from its arguments."""

    @abc.abstractmethod
    def check(self, item: Item) -> None:
        """Raise whatever can be known without doing it."""

    @abc.abstractmethod
    def read(self, item: Item, in_batch: bool) -> Any:
        """It may run on another thread, so it leaves the device alone."""

    @abc.abstractmethod
    def write(self, item: Item, content: Any) -> Written:
        """`content` is from `read`."""

    def may_read_beside(self, content: Any) -> bool:
        """Whether the next item may be read while this is written."""
        return True


@dataclass(frozen=True)
class Outcome:
    written: Written | None = None
    """None after a check, or a failure."""
    seconds: float = 0
    error: Exception | None = None
    is_fatal: bool = False
    """The other items would fail too."""


def attempt(work: Callable[..., Written | None], *args: Any) -> Outcome:
    started = time.perf_counter()
    try:
        return Outcome(work(*args), time.perf_counter() - started)
    except Exception as error:
        is_dead = isinstance(error, RuntimeError) and killed_the_context(error)
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        return Outcome(None, time.perf_counter() - started, error, is_dead or is_full)


def message_of(error: BaseException) -> str:
    return str(error) if isinstance(error, TacitError | OSError) else f"{type(error).__name__}: {error}"
