"""Stepping down through routes: which errors allow it, and the memory of what has failed."""

import contextlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from ...errors import RouteError, TacitError, UnsuitedRouteError, first_line
from ...log import warn_once
from ..runtime.cuda_errors import blas_fault_in, killed_the_context
from ..runtime.out_of_memory import is_out_of_memory

Step = tuple[str, Callable[[], torch.Tensor]]


class DeadContextError(TacitError, RuntimeError):
    """A CUDA error after which nothing runs on the card."""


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


def _with_room(step: Callable[[], torch.Tensor]) -> torch.Tensor:
    try:
        return step()
    except RuntimeError as error:
        if not (blas_fault_in(error) and is_out_of_memory(error)):
            raise
    # cuBLAS allocates for itself, and cannot use what torch's cache holds.
    torch.cuda.empty_cache()
    return step()


def first_served(
    kind: Kind, steps: Iterable[Step], cause_of: Callable[[Exception], str | None] = recoverable_cause
) -> Served:
    """The result of the first step that works. The last one must need nothing that can be broken."""
    failures: dict[str, str] = {}
    is_news = False
    for name, step in steps:
        if (kind, name) in failed:
            failures[name] = failed[kind, name]
            continue
        try:
            result = _with_room(step)
        except UnsuitedRouteError:
            continue
        except (RouteError, RuntimeError, ValueError) as error:
            raise_if_fatal(error)
            cause = f"Tacit's kernel cannot run: {error}" if isinstance(error, RouteError) else cause_of(error)
            if cause is None:
                raise
            _check_context(kind.device)
            failures[name], is_news = cause, True
            # A full card is no verdict on the route.
            if not is_out_of_memory(error):
                failed[kind, name] = cause
        else:
            if is_news:
                warn_once(f"Safe GEMM runs {kind} on route {name} where it must, since {explained(failures)}.")
            return Served(result, name, failures)
    raise RouteError(f"No route serves {kind}: {explained(failures)}. `tacit doctor` gives the fix.")


def forced(name: str, device: torch.device, step: Callable[[], torch.Tensor]) -> Served:
    try:
        return Served(_with_room(step), name, {})
    except (RouteError, RuntimeError) as error:
        raise_if_fatal(error)
        if isinstance(error, RouteError):
            raise type(error)(f"Route {name} cannot run: {error}. Route auto picks one that can.") from error
        if not (cause := recoverable_cause(error)):
            raise
        _check_context(device)
        raise RouteError(f"Route {name} cannot run: {cause}. Route auto picks one that can.") from error


def explained(failures: dict[str, str]) -> str:
    """Each cause once, whichever routes met it, so that one fault makes one warning."""
    return "; and ".join(dict.fromkeys(failures.values()))


def unrouted() -> contextlib.AbstractContextManager[object]:
    """Within the block torch's functions are torch's own, even inside `safe_gemm()`."""
    return torch._C.DisableTorchFunction()
