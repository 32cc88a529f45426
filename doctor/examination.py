"""The order of the checks, and what becomes of one that fails or cannot run."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from . import advice, packages
from .driver import Driver, check_driver, read_driver
from .finding import Finding, gist

if TYPE_CHECKING:
    import torch

Check = Callable[..., Finding | Iterable[Finding]]


def examine() -> Iterator[Finding]:
    """Findings as they are made, causes before their effects. It raises nothing."""
    yield from _isolated("Python", packages.check_python)
    driver = Driver()
    try:
        driver = read_driver()
        yield check_driver(driver)
    except Exception as error:
        yield _unforeseen("Driver", error)
    yield from _isolated("Libraries", packages.check_libraries)
    if broken_torch := packages.check_torch_import():
        yield broken_torch
        yield from _isolated("CuPy", packages.list_cupys)
    else:
        yield from _isolated("Tacit", _examine_with_torch, driver)


def _examine_with_torch(driver: Driver) -> Iterator[Finding]:
    from . import toolchain, torch_build

    yield from _isolated("torch", torch_build.check_torch)
    [cuda] = _isolated("CUDA", torch_build.check_cuda, driver)
    yield cuda
    if cuda.status == "note":
        yield from map(_as_harmless, _isolated("CuPy", toolchain.check_compiler))
        yield from map(_as_harmless, _isolated("Kernel cache", toolchain.check_cache))
        return
    compiler_works = yield from _isolated("CuPy", toolchain.check_compiler)
    yield from _isolated("Kernel cache", toolchain.check_cache)
    if cuda.status == "ok":
        for device in torch_build.cuda_devices():
            yield from _isolated(f"Card {device}", _examine_card, device, compiler_works)


def _examine_card(device: "torch.device", compiler_works: bool) -> Iterator[Finding]:
    from ..kernels.routes import KERNEL_ROUTES
    from ..kernels.runtime.card import card_of
    from . import cards, cublas, torch_build

    card = card_of(device)
    yield from _isolated(f"Card {device}", cards.describe_card, device, card)
    torch_works = yield from _isolated("torch on the card", torch_build.check_torch_on_card, device, card)
    if torch_works:
        yield from _isolated("cuBLAS", cublas.check_cublas, device, card)
        yield from _isolated("Safe GEMM", cublas.list_reroutings, device)
        yield from _isolated("cuDNN", torch_build.check_cudnn, device, card)
    if compiler_works:
        compiler_works = yield from _isolated("Kernel target", cards.check_architecture, card)
    if not (torch_works and compiler_works):
        yield Finding("Routes", "note", "not tested, because of the fault above")
        return
    for name in KERNEL_ROUTES:
        yield from _isolated(f"Route {name}", cards.check_route, name, device, card)
    yield from _isolated("Decoding", cards.check_decoding, device)


def _isolated(subject: str, check: Check, *args: Any) -> Generator[Finding, None, bool]:
    """Run a check, whose own failure is one more finding. Returns whether it found no fault."""
    sound = True
    try:
        result = check(*args)
        for finding in [result] if isinstance(result, Finding) else result:
            sound &= finding.status != "fault"
            yield finding
    except Exception as error:
        yield _unforeseen(subject, error)
        return False
    return sound


def _unforeseen(subject: str, error: Exception) -> Finding:
    fix = advice.fix_for_passing_fault(error) or advice.REPORT
    return Finding(subject, "fault", f"the check itself failed: {gist(error)}", fix)


def _as_harmless(finding: Finding) -> Finding:
    if finding.status != "fault":
        return finding
    return replace(finding, status="note", detail=f"{finding.detail}. Only kernels on an NVIDIA card need it", fix="")
