"""The formats of latents, and the checks that one can be decoded, before any work is spent on it."""

import math
from typing import Any

import torch

from ..errors import InputError
from ..kernels.conv.attention import check_key_count
from .families.recognition import VAES_BY_LATENT_CHANNELS
from .network.description import Description, Extent
from .network.steps import Attention, Statistics

LATENT_FORMATS = ("comfyui", "diffusers")


def check_latent_format(name: str) -> None:
    if name not in LATENT_FORMATS:
        raise InputError(f"There is no latent format {name!r}. Choose one of: {', '.join(LATENT_FORMATS)}.")


def check_format_is_known(description: Description, latent_format: str) -> None:
    if latent_format != "comfyui" and isinstance(sharers := description.statistics, str):
        raise InputError(
            f"The latent format {latent_format} is ambiguous for this VAE: {sharers} share its structure, but scale "
            "their latents differently. Use the format comfyui, which is diffusers' latent divided by the VAE's "
            "scaling_factor, plus its shift_factor."
        )


def statistics_of(
    description: Description, latent_format: str, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The mean and deviation that this format takes out of ComfyUI's, if any."""
    if latent_format == "comfyui" or not isinstance(statistics := description.statistics, Statistics):
        return None
    mean, deviation = torch.tensor([statistics.mean, statistics.deviation], dtype=torch.float32, device=device)
    return mean, deviation


def video_member(latent: Any) -> Any:
    """Audio + video models leave a nested latent whose first member is the video."""
    return latent.unbind()[0] if getattr(latent, "is_nested", False) else latent


def check_finite(latent: torch.Tensor) -> None:
    # The sum is far quicker, and the GPU is idle meanwhile.
    if not latent.sum().isfinite() and (broken := int((~latent.isfinite()).sum())):
        raise InputError(
            f"The latent was already broken before decoding: {broken} of its {latent.numel()} values are NaN or "
            "infinite. Look at the sampler that made it: its model's precision, attention mode and CFG."
        )


def check_attention_size(description: Description, input_size: Extent) -> None:
    for stage, extent in zip(description.stages, description.extents(input_size), strict=False):
        if isinstance(step := stage.step, Attention):
            check_key_count(math.prod(extent if step.whole_clip else extent[1:]), stage.out_channels, step.whole_clip)


def check_shape(shape: tuple[int, ...], description: Description) -> None:
    if len(shape) not in (4, 5):
        raise InputError(
            f"The latent has shape {shape}, but must be (batch, channels, frames, height, width), "
            "or (batch, channels, height, width) for still images."
        )
    if 0 in shape:
        raise InputError(f"The latent is empty: its shape is {shape}.")
    if shape[1] != description.latent_channels:
        fitting = VAES_BY_LATENT_CHANNELS.get(shape[1])
        advice = f"Use the {fitting} VAE." if fitting else "Use the VAE of the model that made the latent."
        if len(shape) == 4 and shape[0] == description.latent_channels:
            advice += " If this is a single clip without its batch axis, add that axis in front."
        raise InputError(
            f"The latent has {shape[1]} channels (shape {shape}), "
            f"but this {description.family} VAE takes {description.latent_channels}. {advice}"
        )
    check_attention_size(description, (shape[2] if len(shape) == 5 else 1, shape[-2], shape[-1]))


def checked_latent(latent: Any, description: Description) -> torch.Tensor:
    """`latent` as (B, C, T, h, w), or an InputError that says what is wrong with it."""
    latent = video_member(latent)
    if not isinstance(latent, torch.Tensor):
        hint = ' Pass its "samples" entry.' if isinstance(latent, dict) else ""
        raise InputError(f"The latent must be a torch tensor, not a {type(latent).__name__}.{hint}")
    check_shape(tuple(latent.shape), description)
    if latent.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise InputError(f"The latent holds {latent.dtype} values, but must hold 16, 32 or 64-bit floating point.")
    check_finite(latent)
    return (latent.unsqueeze(2) if latent.ndim == 4 else latent).detach()
