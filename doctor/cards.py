"""Checks of Tacit's own kernels on one card."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from ..errors import RouteError, UnsuitedRouteError
from ..kernels.gemm.routes import trusted_gemm
from ..kernels.routes import KERNEL_ROUTES, open_route, trusted_route
from ..kernels.runtime.card import Card
from ..kernels.runtime.compiler import architecture_for
from ..kernels.runtime.trust import SKIP_VARIABLE
from ..vae.devices import choose_dtype, dtype_name
from ..vae.families import wan21
from . import advice
from .finding import Finding, Status, gist


def describe_card(device: torch.device, card: Card) -> Iterator[Finding]:
    capability = "{}.{}".format(*card.capability)
    gibibytes = torch.cuda.get_device_properties(device).total_memory / 2**30
    yield Finding(
        f"Card {device}",
        "ok",
        f"{card.name}, capability {capability}, {gibibytes:.0f} GiB, {card.multiprocessors} multiprocessors, "
        f"{card.shared_bytes // 1024} KiB of shared memory",
    )
    if card.is_zluda:
        detail = "the capability is invented and there are no tensor cores, so of the kernels only simt can run"
        yield Finding("ZLUDA", "note", detail, advice.ZLUDA)


def check_architecture(card: Card) -> Finding:
    try:
        architecture = architecture_for(card)
    except RouteError as error:
        return Finding(
            "Kernel target", "fault", str(error).partition(". ")[0], advice.install_torch("for CUDA 12.6 or older")
        )
    if architecture.startswith("compute_") and not card.is_zluda:
        detail = f"{architecture}: the card is newer than NVRTC, so the driver finishes compiling each kernel"
        return Finding("Kernel target", "note", detail)
    return Finding("Kernel target", "ok", architecture)


def _fix_for_route(name: str, card: Card, error: Exception) -> str:
    lasting = advice.ZLUDA if card.is_zluda else f"{advice.UPDATE_DRIVER} If it still fails: {advice.REPORT}"
    remedy = advice.fix_for_passing_fault(error) or lasting
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return remedy
    return f"{remedy} To do without this route, set {SKIP_VARIABLE}={name}."


def check_route(name: str, device: torch.device, card: Card) -> Iterator[Finding]:
    dtypes_by_outcome: dict[tuple[Status, str, str], list[str]] = defaultdict(list)
    for dtype in KERNEL_ROUTES[name].dtypes:
        outcome: tuple[Status, str, str] = ("ok", "passes its self-test", "")
        try:
            trusted_route(name, device, dtype)
            trusted_gemm(name, device, dtype)
        except UnsuitedRouteError as reason:
            outcome = ("note", f"not used, as {reason}", "")
        except Exception as error:
            words = str(error) if isinstance(error, RouteError) else gist(error)
            outcome = ("fault", words, _fix_for_route(name, card, error))
        dtypes_by_outcome[outcome].append(dtype_name(dtype))
    for (status, words, fix), dtypes in dtypes_by_outcome.items():
        yield Finding(f"Route {name}", status, f"{', '.join(dtypes)}: {words}", fix)


def check_decoding(device: torch.device) -> Finding:
    dtype = choose_dtype(None, device)
    route = open_route("auto", device, dtype, wan21.describe().layers).name
    return Finding(
        "Decoding", "note" if route == "torch" else "ok", f"Wan 2.1 takes route {route} in {dtype_name(dtype)}"
    )
