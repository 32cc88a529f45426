"""Checks of torch's build, against the driver and against a card."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F

from .. import environment
from ..kernels.runtime.card import Card
from . import advice
from .driver import Driver
from .finding import Finding, gist


def check_torch() -> Iterator[Finding]:
    cuda, rocm = torch.version.cuda, torch.version.hip
    built = f"for CUDA {cuda}" if cuda else f"for ROCm {rocm}" if rocm else "without CUDA"
    build = f"{torch.__version__}, built {built}"
    if torch.__version__ < environment.OLDEST_TORCH:
        yield Finding(
            "torch", "note", f"{build}. The nodes load, but some may need {environment.OLDEST_TORCH} or newer"
        )
    else:
        yield Finding("torch", "ok", build)
    try:
        torch.zeros(1).numpy()
    except RuntimeError as error:
        fix = f"{environment.as_advice(environment.pip_commands(['numpy<2']))}, or update torch."
        yield Finding(
            "torch with NumPy", "fault", f"torch cannot use NumPy {environment.version_of('numpy')}: {gist(error)}", fix
        )


def cuda_devices() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def check_cuda(driver: Driver) -> Finding:
    """Its status is ok only if torch can use an NVIDIA card."""
    if torch.version.hip:
        return Finding("CUDA", "note", "none: with ROCm, Tacit runs on torch alone")
    if torch.version.cuda is None:
        if driver.card_names:
            detail = f"this torch cannot use the {driver.card_names[0]}, as it was built without CUDA"
            return Finding("CUDA", "fault", detail, advice.install_torch("for CUDA"))
        return Finding("CUDA", "note", "no NVIDIA card, so Tacit runs on torch alone")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They repeat the error, or what the checks of each card say.
            torch.cuda.init()
            count = len(cuda_devices())
    except Exception as error:  # Mostly a RuntimeError, but torch's deferred calls have their own type.
        return _why_cuda_fails(driver, error)
    return Finding("CUDA", "ok", f"torch sees {count} card{'s' * (count != 1)}")


def _why_cuda_fails(driver: Driver, error: Exception) -> Finding:
    words = str(error).lower()
    found_none = "no nvidia driver" in words or "no cuda gpus" in words or "stub library" in words
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if found_none and not driver.card_names:
        return Finding("CUDA", "note", "no NVIDIA card, so Tacit runs on torch alone")
    if found_none and visible is not None:
        detail = f"CUDA_VISIBLE_DEVICES={visible} hides every card, so Tacit runs on torch alone"
        return Finding("CUDA", "note", detail, "Unset it to use the card.")
    fix = advice.fix_for_passing_fault(error) or f"Restart the computer. If that does not help: {advice.UPDATE_DRIVER}"
    if driver.newest_cuda and driver.newest_cuda[0] < environment.major(str(torch.version.cuda)):
        older_torch = advice.install_torch(f"for CUDA {driver.newest_cuda[0]}")
        fix = f"The driver is too old for CUDA {torch.version.cuda}. {advice.UPDATE_DRIVER} Or: {older_torch}"
    return Finding("CUDA", "fault", f"torch cannot start CUDA: {gist(error)}", fix)


def build_serves(architectures: Sequence[str], capability: tuple[int, int]) -> bool:
    """Machine code (sm_86) runs on later cards of the same major, and PTX (compute_86) on all later cards."""
    for architecture in architectures:
        if match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", architecture):
            kind, built, suffix = match[1], (int(match[2]), int(match[3])), match[4]
            any_major = kind == "compute" and not suffix
            if built == capability or (
                suffix != "a" and built < capability and (any_major or built[0] == capability[0])
            ):
                return True
    return False


def _build_for(card: Card) -> str:
    if card.capability < (7, 5):
        return advice.install_torch("for CUDA 12.6 or older")
    return advice.install_torch("in their newest release" + ", for CUDA 12.8 or newer" * (card.capability >= (10, 0)))


def _run_a_torch_kernel(device: torch.device) -> None:
    if torch.arange(4.0, device=device).square().sum().item() != 14:
        raise ArithmeticError("a sum of squares came out wrong")


def check_torch_on_card(device: torch.device, card: Card) -> Finding:
    subject, architectures = "torch on the card", torch.cuda.get_arch_list()
    # ZLUDA invents its capability, and translates whatever PTX it is given.
    lacks_card = not card.is_zluda and not build_serves(architectures, card.capability)
    lacking = "torch is built for {}, and this card is sm_{}{}".format(" ".join(architectures), *card.capability)
    try:
        _run_a_torch_kernel(device)
    except Exception as error:
        if lacks_card:
            return Finding(subject, "fault", f"{lacking}: {gist(error)}", _build_for(card))
        fix = advice.fix_for_passing_fault(error) or (advice.ZLUDA if card.is_zluda else advice.UPDATE_DRIVER)
        return Finding(subject, "fault", f"its own kernels fail: {gist(error)}", fix)
    if lacks_card:
        return Finding(subject, "note", f"its kernels run, although {lacking}")
    return Finding(subject, "ok", "its kernels run")


def _run_cudnn(device: torch.device) -> None:
    ones = torch.ones(1, 8, 3, 3, 3, device=device)
    if abs(F.conv3d(ones, ones).item() - ones.numel()) > 0.5:
        raise ArithmeticError("a convolution came out wrong")


def check_cudnn(device: torch.device, card: Card) -> Finding:
    cudnn = torch.backends.cudnn
    if not (cudnn.is_available() and cudnn.enabled):
        return Finding("cuDNN", "note", f"{'turned off' if cudnn.is_available() else 'absent'}. Tacit does not need it")
    try:
        version = cudnn.version()
        _run_cudnn(device)
    except Exception as error:
        if card.is_zluda:
            fix = "Start ComfyUI with ZLUDA's own launcher, or set torch.backends.cudnn.enabled = False."
        elif card.capability < (7, 5):
            fix = _build_for(card)
        else:
            fix = f"Take other copies of cuDNN out of PATH and LD_LIBRARY_PATH. Or: {advice.install_torch('afresh')}"
        detail = f"{gist(error)}\nTacit decodes without it, but other nodes' convolutions need it"
        return Finding("cuDNN", "fault", detail, advice.fix_for_passing_fault(error) or fix)
    return Finding("cuDNN", "ok", f"{version}, and a convolution runs")
