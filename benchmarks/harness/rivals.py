"""Other people's decoders, built on the same weights as ours."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ...errors import InputError, TacitError
from ...vae.families import wan22

Weights = Mapping[str, torch.Tensor]


def import_comfyui(folder: Path) -> str:
    """Make a checkout importable as a library. Returns its version."""
    if not (folder / "comfy" / "sd.py").is_file():
        raise InputError(f"{folder} is not a ComfyUI checkout: it has no comfy/sd.py.")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    from comfy.cli_args import args

    args.cpu = not torch.cuda.is_available()
    import comfy.sd  # noqa: F401
    from comfyui_version import __version__

    return str(__version__)


def comfyui_vae(weights: Weights, device: torch.device, dtype: torch.dtype) -> Any:
    from comfy.sd import VAE

    # It would list every missing encoder weight.
    logging.disable(logging.WARNING)
    try:
        return VAE(sd=dict(weights), device=device, dtype=dtype)
    finally:
        logging.disable(logging.NOTSET)


def unload_comfyui_models() -> None:
    if model_management := sys.modules.get("comfy.model_management"):
        model_management.unload_all_models()


@contextlib.contextmanager
def stopping_at_lossy_tiles() -> Iterator[None]:
    """Out of memory, ComfyUI quietly works in blended tiles, which would pass for a run with a small peak."""
    import comfy.sd

    def stop(*_: object, **__: object) -> None:
        raise TacitError("out of memory: ComfyUI fell back to tiles")

    names = [
        name.format(verb) for name in ("{}_tiled_", "{}_tiled_3d", "_{}_tiled_owned") for verb in ("decode", "encode")
    ]
    tilers: dict[str, Any] = dict.fromkeys(names, stop)
    with mock.patch.multiple(comfy.sd.VAE, create=True, **tilers):
        yield


def diffusers_vae(weights: Weights) -> Any:
    """diffusers' Wan 2.1 or 2.2 in fp32 with no encoder. Its own converter renames the weights of the first."""
    from diffusers import AutoencoderKLWan
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    channels, width = weights["decoder.head.2.weight"].shape[:2]
    latent_channels = len(weights["conv2.weight"])
    is_wan22 = latent_channels == wan22.LATENT_CHANNELS
    options = {"z_dim": latent_channels, "is_residual": True, "patch_size": 2} if is_wan22 else {}
    with torch.device("meta"):
        vae: Any = AutoencoderKLWan(base_dim=width, out_channels=channels, **options)
    if is_wan22:
        renamed = {key: weights[name] for key in vae.state_dict() if (name := wan22.original_name(key)) in weights}
    else:
        renamed = convert_wan_vae_to_diffusers(dict(weights))
    for part in ("decoder", "post_quant_conv"):
        own = {key[len(part) + 1 :]: value.float() for key, value in renamed.items() if key.startswith(f"{part}.")}
        getattr(vae, part).load_state_dict(own, assign=True)
    vae.encoder = vae.quant_conv = None
    return vae.eval().requires_grad_(False)


def as_frames(video: torch.Tensor) -> torch.Tensor:
    """(B, C, F, H, W) in -1..1 -> (B, F, H, W, C) fp32 in 0..1."""
    return ((video.float() + 1) / 2).clamp(0, 1).movedim(1, -1)


def reference_frames(weights: Weights, latent: torch.Tensor) -> torch.Tensor:
    """diffusers' decode in true fp32, on the latent's device."""
    vae = diffusers_vae(weights).to(latent.device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return as_frames(vae.decode(latent.float()).sample)


def fastvae_decoder(weights: Weights, device: torch.device, dtype: torch.dtype) -> Any:
    from fastvae import FastVAEDecoder

    return FastVAEDecoder.from_vae(torch.nn.Module.to(diffusers_vae(weights), dtype)).to(device)
