"""The one module that imports ComfyUI. It does so late, so that the pack loads without it."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from ..vae.job import Progress
from .stand_in import replaceable

VAE = Any
"""A `comfy.sd.VAE`."""
CLIP = Any
"""A `comfy.sd.CLIP`."""
Patcher = Any
"""A `comfy.model_patcher.ModelPatcher`, which is what a MODEL link carries."""


def is_running() -> bool:
    return "comfy.model_management" in sys.modules


def is_stock_vae(vae: VAE, verb: str) -> bool:
    """Whether `vae` decodes or encodes with ComfyUI's own method, and not another pack's."""
    stock_class = getattr(sys.modules.get("comfy.sd"), "VAE", None)
    method = getattr(getattr(vae, verb, None), "__func__", None)
    return stock_class is not None and getattr(method, "without_safe_gemm", method) is getattr(stock_class, verb)


def prompt_executor_class() -> Any:
    """None where ComfyUI is used as a library, and runs no prompts."""
    return getattr(sys.modules.get("execution"), "PromptExecutor", None)


def wrap_sampling(model: Patcher, key: str, wrapper: Callable[..., Any]) -> None:
    """Around each call of the network, and around the whole run, which also holds ControlNets and previews."""
    from comfy.patcher_extension import WrappersMP

    for place in (WrappersMP.APPLY_MODEL, WrappersMP.OUTER_SAMPLE):
        model.remove_wrappers_with_key(place, key)
        model.add_wrapper_with_key(place, key, wrapper)


def on_clone(patcher: Patcher, key: str, callback: Callable[[Patcher, Patcher], None]) -> None:
    """`callback(parent, clone)` runs for every later clone, and for their clones."""
    from comfy.patcher_extension import CallbacksMP

    patcher.remove_callbacks_with_key(CallbacksMP.ON_CLONE, key)
    patcher.add_callback_with_key(CallbacksMP.ON_CLONE, key, callback)


def default_vae_placement() -> tuple[torch.device, torch.dtype]:
    from comfy import model_management

    device = model_management.vae_device()
    return device, model_management.vae_dtype(device, [torch.bfloat16, torch.float16, torch.float32])


def chose_fp32_for_want_of_bf16(vae: VAE) -> bool:
    """And not because the user asked for it."""
    from comfy.cli_args import args

    allowed = set(getattr(vae, "working_dtypes", ()))
    was_asked = args.fp32_vae or args.force_fp32
    return vae.vae_dtype == torch.float32 and allowed == {torch.bfloat16, torch.float32} and not was_asked


def output_dtype(vae: VAE) -> torch.dtype:
    return vae.vae_output_dtype() if hasattr(vae, "vae_output_dtype") else torch.float32


def effective_weights(vae: VAE, keys: Iterable[str]) -> dict[str, torch.Tensor]:
    """Weights on the CPU with this VAE's patches, and no other clone's, wherever the host keeps them now.

    A module's own parameters will not do: they may lack the patches (dynamic VRAM) or hold another clone's.
    """
    from comfy.lora import calculate_weight

    unpatched_and_patches = vae.patcher.get_key_patches()
    weights = {}
    for key in keys:
        (unpatched, _), *patches = unpatched_and_patches[key]
        weight = unpatched.detach().cpu()
        weights[key] = calculate_weight(patches, weight.to(torch.float32, copy=True), key) if patches else weight
    return weights


@replaceable
def request_memory(device: torch.device, size: int) -> int:
    """Have the host move models off `device` until `size` bytes are free. Returns how many are, beyond its reserve."""
    from comfy import model_management

    model_management.free_memory(size + model_management.extra_reserved_memory(), device)
    return spare_memory(device)


def spare_memory(device: torch.device) -> int:
    """What is free beyond the host's reserve, which `--reserve-vram` sets."""
    from comfy import model_management

    return max(0, int(model_management.get_free_memory(device) - model_management.extra_reserved_memory()))


@replaceable
def new_output_path(prefix: str, suffix: str) -> Path:
    """A name that is not taken in the host's output folder, numbered as its own save nodes do."""
    import folder_paths

    folder, name, number, *_ = folder_paths.get_save_image_path(prefix, folder_paths.get_output_directory())
    return Path(folder, f"{name}_{number:05}_{suffix}")


@replaceable
def output_folder() -> Path:
    import folder_paths

    return Path(folder_paths.get_output_directory())


def output_entry(path: Path) -> dict[str, str]:
    """How a node tells the browser of a file that it saved."""
    subfolder = "/".join(path.parent.relative_to(output_folder()).parts)
    return {"filename": path.name, "subfolder": subfolder, "type": "output"}


@replaceable
def raise_if_cancelled() -> None:
    from comfy import model_management

    model_management.throw_exception_if_processing_interrupted()


def is_cancellation(error: BaseException) -> bool:
    """By name, since the headless runner has no ComfyUI. In older hosts it is an ordinary Exception."""
    return type(error).__name__ == "InterruptProcessingException"


@replaceable
def progress_bar(total: int) -> Progress:
    """Shows progress on the running node, and stops the run once Cancel is pressed."""
    from comfy.utils import ProgressBar

    bar = ProgressBar(total)

    def update(done: int, total: int) -> None:
        raise_if_cancelled()
        bar.update_absolute(done, total)

    return update


@replaceable
def input_folder() -> Path:
    import folder_paths

    return Path(folder_paths.get_input_directory())


@replaceable
def compute_device() -> torch.device:
    from comfy import model_management

    return model_management.get_torch_device()


@replaceable
def intermediate_device() -> torch.device:
    """Where results wait between nodes."""
    from comfy import model_management

    return model_management.intermediate_device()
