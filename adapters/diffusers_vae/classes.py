"""The classes of diffusers that the engine reproduces. To add one, add a row."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ...errors import UnknownVAEError
from ...vae.network.direction import Direction
from ...vae.network.steps import GroupNorm
from .ltx import translate_ltx

Weights = Mapping[str, torch.Tensor]
Translate = Callable[[Any, Direction, Weights, dict[str, Any]], tuple[Weights, dict[str, Any] | None]]
"""From a VAE, a direction, its weights and a call's further arguments, to the weights and `config` of a file.

It removes the arguments that it has dealt with, and raises UnknownVAEError for what the engine would get wrong.
"""


def _as_it_is(vae: Any, direction: Direction, weights: Weights, arguments: dict[str, Any]) -> tuple[Weights, None]:
    return weights, None


def _wan(vae: Any, direction: Direction, weights: Weights, arguments: dict[str, Any]) -> tuple[Weights, None]:
    if vae.config.patch_size != (2 if vae.config.is_residual else None):
        raise UnknownVAEError("its patches are neither Wan 2.1's nor Wan 2.2's")
    return weights, None


def _qwen21(vae: Any, direction: Direction, weights: Weights, arguments: dict[str, Any]) -> tuple[Weights, None]:
    # Its shortcuts depend on these, and no weight that runs shows them.
    if vae.config.patch_size is not None or list(vae.config.temperal_downsample) != [False, True, True, True]:
        raise UnknownVAEError("its configuration is not Qwen-Image 2.1's")
    return weights, None


def _kl(vae: Any, direction: Direction, weights: Weights, arguments: dict[str, Any]) -> tuple[Weights, None]:
    if vae.config.act_fn not in ("silu", "swish") or vae.config.norm_num_groups != GroupNorm.groups:
        raise UnknownVAEError("its activation or its groups are not Stable Diffusion's")
    return weights, None


class VAEClass(NamedTuple):
    moments_layers: tuple[str, ...]
    """The first that it has is the encoder's last, whose further filters give the variance. By the engine's names."""
    clamps: bool = False
    """Whether `decode` holds its pixels to -1..1."""
    translate: Translate = _as_it_is
    axes: int = 5
    """Of its latents and its pixels. 4 for pictures."""


_LTX = VAEClass(("encoder.conv_out.conv",), translate=translate_ltx)
_KL = VAEClass(("quant_conv", "encoder.conv_out"), translate=_kl, axes=4)
CLASSES = {
    "AutoencoderKLWan": VAEClass(("conv1",), clamps=True, translate=_wan),
    "AutoencoderKLQwenImage": VAEClass(("conv1",), clamps=True),
    "AutoencoderKLQwenImage21": VAEClass(("conv1",), clamps=True, translate=_qwen21),
    "AutoencoderKLLTXVideo": _LTX,
    "AutoencoderKLLTX2Video": _LTX,
    "AutoencoderKL": _KL,
    "AutoencoderKLFlux2": _KL,
}
_LEFT_OUT = {
    "AutoencoderKLHunyuanVideo15": "its attention sees only earlier frames, and the engine's, like ComfyUI's, sees all",
}


def class_of(vae: Any) -> VAEClass:
    """Raises UnknownVAEError, whose text completes "... because"."""
    name = type(vae).__name__
    if name not in CLASSES or not type(vae).__module__.startswith("diffusers."):
        raise UnknownVAEError(_LEFT_OUT.get(name, f"Tacit runs only diffusers' own {', '.join(CLASSES)}"))
    return CLASSES[name]
