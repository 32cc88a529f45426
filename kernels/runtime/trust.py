"""A route is used only after it reproduces a known answer: a kernel that loads may still be wrong on a new machine."""

import contextlib
import os
import re
import zlib
from collections.abc import Callable
from typing import TypeVar, cast

import torch

from ...errors import RouteError, TacitError, UnsuitedRouteError, first_line
from .card import card_of
from .hardware import Hardware
from .once import Once
from .out_of_memory import is_out_of_memory

SKIP_VARIABLE = "TACIT_SKIP_ROUTES"

Kernels = TypeVar("Kernels", bound=Hardware)


def skipped_routes() -> set[str]:
    return set(re.findall(r"\w+", os.environ.get(SKIP_VARIABLE, "").lower()))


def trusted(
    kind: type[Kernels],
    device: torch.device,
    dtype: torch.dtype,
    self_test: Callable[[Kernels], None],
    ahead: Callable[[Kernels], object] | None = None,
) -> Kernels:
    """The route, once it has passed its self-test on this device. The error says why not, as a clause.

    If the test is still to run, `ahead` may first compile what the caller will need.
    """
    if kind.name in skipped_routes():
        raise UnsuitedRouteError(f"{SKIP_VARIABLE} lists it")
    return cast(Kernels, _tested(kind, device, dtype, self_test=self_test, ahead=ahead))


@Once
def _tested(
    kind: type[Kernels],
    device: torch.device,
    dtype: torch.dtype,
    self_test: Callable[[Kernels], None],
    ahead: Callable[[Kernels], object] | None,
) -> Kernels:
    card = card_of(device)
    if card is None:
        raise UnsuitedRouteError(f"it needs an NVIDIA card, and {device} is none")
    route = kind(card, device, dtype)
    if ahead:
        # One caller's problem is no verdict on the route. The caller meets it again when it prepares.
        with contextlib.suppress(Exception):
            ahead(route)
    try:
        route.load()
        self_test(route)
    except TacitError:
        raise
    except Exception as error:  # A driver or CuPy that we have never met fails in its own ways.
        if is_out_of_memory(error):
            raise torch.cuda.OutOfMemoryError(str(error)) from error
        raise RouteError(
            f"its self-test failed with {type(error).__name__}: {first_line(error)}. "
            f"If CUDA errors follow, restart with the environment variable {SKIP_VARIABLE}={kind.name}"
        ) from error
    return route


def trit_source(route: Hardware) -> Callable[..., torch.Tensor]:
    """Makes tensors of -1, 0 and 1, whose sums are exact."""
    # Seeded by the route, or one that wrote nothing could pass on what another left in the same memory.
    generator = torch.Generator("cpu").manual_seed(zlib.crc32(f"{route.name} {route.dtype}".encode()))
    return lambda *shape: torch.randint(-1, 2, shape, generator=generator, dtype=torch.float64, device="cpu")


def check_none_wrong(wrong: torch.Tensor) -> None:
    if wrong.any():
        raise RouteError(
            f"its self-test got {int(wrong.sum())} of {wrong.numel()} values wrong. "
            "Update the driver, undo any overclocking, and report it with the output of `tacit doctor`"
        )
