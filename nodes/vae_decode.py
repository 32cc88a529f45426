"""The TacitVAEDecode node."""

from typing import Any

import torch

from ..comfyui import host
from ..comfyui.decoding import decode
from ..comfyui.inputs import CATEGORY
from ..comfyui.rescue import keeping
from ..comfyui.vae_options import DECODE_INPUTS, options_from_inputs
from ..vae.latent import video_member


class TacitVAEDecode:
    DESCRIPTION = (
        "A faster VAE Decode for Wan, LTX, Qwen-Image, Flux, SDXL, SeedVR2 and others that fits small cards "
        "without seams. Any other video VAE keeps its own code, and gets Tacit's conv3d where that helps. "
        "Other image VAEs, and audio VAEs, decode the stock way."
    )
    CATEGORY = CATEGORY
    FUNCTION = "decode"
    RETURN_TYPES = ("IMAGE",)
    OUTPUT_TOOLTIPS = ("The frames of every batch item, one after another.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "samples": ("LATENT", {"tooltip": "The latent from a sampler or from Load Latent."}),
                "vae": ("VAE", {"tooltip": "The VAE that belongs to the model which made the latent."}),
            },
            "optional": dict(DECODE_INPUTS),
        }

    def decode(
        self,
        samples: dict[str, Any],
        vae: host.VAE,
        route: str = "auto",
        vram_budget: float = 0.0,
        decoder_seed: int = 0,
        algorithm: str = "auto",
    ) -> tuple[torch.Tensor]:
        with keeping(latent := video_member(samples["samples"])):
            images = decode(vae, latent, options_from_inputs(route, vram_budget, decoder_seed, algorithm))
        return (images.flatten(0, 1) if images.ndim == 5 else images,)
