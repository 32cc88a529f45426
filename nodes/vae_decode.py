"""The TacitVAEDecode node."""

from typing import Any

import torch

from ..vae.latent import video_member
from . import host
from .decoding import decode
from .inputs import CATEGORY, ROUTE_INPUT


class TacitVAEDecode:
    DESCRIPTION = "A faster VAE Decode for Wan 2.1 video and Qwen-Image. Any other VAE decodes the stock way."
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
            "optional": {"route": ROUTE_INPUT},
        }

    def decode(self, samples: dict[str, Any], vae: host.VAE, route: str = "auto") -> tuple[torch.Tensor]:
        images = decode(vae, video_member(samples["samples"]), route)
        return (images.flatten(0, 1) if images.ndim == 5 else images,)
