"""Which of torch's errors let a product step down to its next route, and the memory of what has failed."""

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from ...errors import DeadContextError, RouteError, UnsuitedRouteError, first_line
from ...log import warn_once
from ..runtime.cuda_errors import blas_fault_in, killed_the_context
from ..runtime.fallback import first_working, forced_route_error
from ..runtime.out_of_memory import is_out_of_memory

Attempts = Mapping[str, Callable[[], torch.Tensor]]
"""The same call on each route, in the order to try them."""


class Kind(NamedTuple):
    """Calls that cuBLAS treats alike, so that the failure of one stands for all."""

    device: torch.device
    dtype: torch.dtype
    family: str
    traits: tuple[str, ...] = ()

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")
        return f"{dtype} {self.family} on {self.device}"


class Served(NamedTuple):
    result: torch.Tensor
    route: str
    failures: dict[str, str]
    """The cause for each earlier route that failed, now or before."""


failed: dict[tuple[Kind, str], str] = {}
"""The cause for each kind of call and route that is not tried again."""


def raise_if_fatal(error: BaseException) -> None:
    if isinstance(error, DeadContextError):
        raise error
    if killed_the_context(error):
        raise DeadContextError(
            f"{first_line(error)}. After this error the card serves nothing more in the same "
            "process, so no route can help. Restart ComfyUI, or the program that you are running."
        ) from error


def recoverable_cause(error: Exception) -> str | None:
    """None for the caller's own error, such as a wrong shape or a full card. Raises for a fatal one."""
    raise_if_fatal(error)
    fault = blas_fault_in(error)
    return fault and f"torch fails with {fault}"


def _check_context(device: torch.device) -> None:
    """cuBLAS reports a dead context as its own failure. A failed launch also leaves an error behind, taken here."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        try:
            torch.zeros(1, device=device).item()
        except RuntimeError as error:
            raise_if_fatal(error)


def _with_room(call: Callable[[], torch.Tensor]) -> torch.Tensor:
    try:
        return call()
    except RuntimeError as error:
        if not (blas_fault_in(error) and is_out_of_memory(error)):
            raise
    # cuBLAS allocates for itself, and cannot use what torch's cache holds.
    torch.cuda.empty_cache()
    return call()


def first_served(
    kind: Kind, attempts: Attempts, cause_of: Callable[[Exception], str | None] = recoverable_cause
) -> Served:
    """The result of the first attempt that works. The last one must need nothing that can be broken."""
    is_news = False

    def attempt(name: str) -> torch.Tensor:
        nonlocal is_news
        if (kind, name) in failed:
            raise RouteError(failed[kind, name])
        try:
            return _with_room(attempts[name])
        except UnsuitedRouteError:
            raise
        except (RouteError, RuntimeError, ValueError) as error:
            raise_if_fatal(error)
            cause = f"Tacit's kernel cannot run: {error}" if isinstance(error, RouteError) else cause_of(error)
            if cause is None:
                raise
            _check_context(kind.device)
            is_news = True
            # A full card is no verdict on the route.
            if not is_out_of_memory(error):
                failed[kind, name] = cause
            raise RouteError(cause) from error

    outcome = first_working(attempts, attempt)
    if outcome.result is None or outcome.route is None:
        raise RouteError(f"No route serves {kind}: {explained(outcome.faults)}. `tacit doctor` gives the fix.")
    if is_news:
        warn_once(f"Safe GEMM runs {kind} on route {outcome.route} where it must, since {explained(outcome.faults)}.")
    return Served(outcome.result, outcome.route, outcome.faults)


def forced(name: str, device: torch.device, call: Callable[[], torch.Tensor]) -> Served:
    try:
        return Served(_with_room(call), name, {})
    except (RouteError, RuntimeError) as error:
        raise_if_fatal(error)
        if isinstance(error, RouteError):
            raise forced_route_error(name, error) from error
        if not (cause := recoverable_cause(error)):
            raise
        _check_context(device)
        raise forced_route_error(name, RouteError(cause)) from error


def explained(failures: dict[str, str]) -> str:
    """Each cause once, whichever routes met it, so that one fault makes one warning."""
    return "; and ".join(dict.fromkeys(failures.values()))


def unrouted() -> contextlib.AbstractContextManager[object]:
    """Within the block torch's functions are torch's own, even inside `safe_gemm()`."""
    return torch._C.DisableTorchFunction()
