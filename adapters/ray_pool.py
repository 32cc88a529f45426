"""Long-lived workers on Ray, whose calls are made again if one is lost."""

import collections
import contextlib
import logging
import os
import pickle
import socket
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import urlsplit

from ..errors import InputError, TacitError, first_line
from ..log import warn, warn_once

LOCAL = "local"
_TRIES, _CONNECT_SECONDS, _PATIENCE_SECONDS = 3, 10, 120
_PACKAGE, _INIT = __name__.rpartition(".adapters")[0], Path(__file__).absolute().parents[1] / "__init__.py"
# A Ray that we start listens only on this machine, and reports to nobody.
_LOCAL_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def _import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise InputError("--ray needs Ray, which is not installed. Run `pip install ray`.") from error
    return ray


def _check_listens(address: str) -> None:
    """Ray itself would keep trying for over ten minutes."""
    try:
        parts = urlsplit(f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(f"No Ray answers at {address} ({error}). Give the address that `ray start` prints.") from error


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the `ray` module. For LOCAL it starts a Ray, and stops it afterwards."""
    if address not in (LOCAL, "auto"):
        _check_listens(address)
    with contextlib.ExitStack() as cleanup:
        options: dict[str, Any] = {}
        if address == LOCAL:
            cleanup.enter_context(mock.patch.dict(os.environ, _LOCAL_ENVIRONMENT))
        ray = _import_ray()
        if address == LOCAL:
            # Even with no dashboard and no statistics, that process asks cloud providers' addresses where it runs.
            cleanup.enter_context(mock.patch("ray._private.node.Node.start_api_server", create=True))
            options = {"include_dashboard": False, "object_store_memory": 2**27}  # Only names pass through it.
        cleanup.callback(ray.shutdown)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise TacitError(f"Cannot use Ray at {address} ({first_line(error)}). Check `ray status`.") from error
        yield ray


def _actor_class() -> type:
    """Local, so that Ray sends its code: a worker cannot import a clone that pip has not installed."""

    class TacitWorker:
        def start(self, package: str, init: str, pickled: bytes) -> Any:
            import importlib.util
            import sys

            if os.path.isfile(init) and package not in sys.modules:
                spec: Any = importlib.util.spec_from_file_location(package, init)
                sys.modules[package] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules[package])
            try:
                self.serve = pickle.loads(pickled)()
            except Exception as error:
                return error
            return None

        def call(self, request: Any) -> Any:
            return self.serve(request)

    return TacitWorker


class Lost(NamedTuple):
    """In place of the answer to a request that cost several workers."""

    reason: str


class Pool:
    def __init__(self, ray: Any, make_server: Callable[[], Callable[[Any], Any]], size: int, **resources: Any) -> None:
        """Each worker calls `make_server` once, and then what that returns for each request."""
        self._ray, self._pickled = ray, pickle.dumps(make_server)
        self._actor_class = ray.remote(_actor_class()).options(**resources)
        self._starting: dict[Any, Any] = {}
        self._idle: list[Any] = []
        self._losses_left_while_starting = _TRIES * size
        for _ in range(size):
            self._add_worker()

    def _add_worker(self) -> None:
        actor = self._actor_class.remote()
        self._starting[actor.start.remote(_PACKAGE, str(_INIT), self._pickled)] = actor

    def _replace(self, actor: Any) -> None:
        self._ray.kill(actor)  # One that is only out of reach must not write beside its successor.
        self._add_worker()

    def _welcome(self, reference: Any) -> None:
        actor = self._starting.pop(reference)
        try:
            refusal = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            self._losses_left_while_starting -= 1
            if self._losses_left_while_starting <= 0:
                raise TacitError(f"Ray's workers die as they start ({first_line(error)}). Look in its logs.") from error
            self._replace(actor)
            return
        if isinstance(refusal, ImportError):
            raise TacitError(f"A Ray worker cannot start ({refusal}). Install this pack on every node.")
        if refusal:
            raise refusal
        self._idle.append(actor)

    def answers(self, requests: Sequence[Any]) -> Generator[tuple[int, Any], None, None]:
        """Each request's index and answer, once, as they come."""
        waiting = collections.deque(range(len(requests)))
        busy: dict[Any, tuple[Any, int]] = {}
        losses: collections.Counter[int] = collections.Counter()
        while waiting or busy:
            while waiting and self._idle:
                actor, index = self._idle.pop(), waiting.popleft()
                busy[actor.call.remote(requests[index])] = actor, index
            ready, _ = self._ray.wait([*busy, *self._starting], timeout=_PATIENCE_SECONDS)
            if not ready:
                if not busy:
                    warn_once("No Ray worker has started yet. `ray status` shows whether the cluster has room.")
                continue
            if ready[0] in self._starting:
                self._welcome(ready[0])
                continue
            actor, index = busy.pop(ready[0])
            try:
                answer = self._ray.get(ready[0])
                self._idle.append(actor)
            except self._ray.exceptions.RayError as error:
                self._replace(actor)
                losses[index] += 1
                if losses[index] < _TRIES:
                    warn(f"A Ray worker was lost during {requests[index]}, which is done again.")
                    waiting.appendleft(index)
                    continue
                answer = Lost(f"{_TRIES} Ray workers were lost during it ({first_line(error)})")
            yield index, answer
