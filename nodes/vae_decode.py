"""The TacitVAEDecode node."""

from typing import Any

import torch

from ..vae.budget import from_gibibytes
from ..vae.latent import video_member
from . import host
from .decoding import decode
from .inputs import BUDGET_INPUT, CATEGORY, ROUTE_INPUT


class TacitVAEDecode:
    DESCRIPTION = (
        "A faster VAE Decode for Wan 2.1, Wan 2.2 and Qwen-Image that fits small cards without seams. "
        "Any other VAE decodes the stock way."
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
            "optional": {"route": ROUTE_INPUT, "vram_budget": BUDGET_INPUT},
        }

    def decode(
        self, samples: dict[str, Any], vae: host.VAE, route: str = "auto", vram_budget: float = 0.0
    ) -> tuple[torch.Tensor]:
        images = decode(vae, video_member(samples["samples"]), route, from_gibibytes(vram_budget))
        return (images.flatten(0, 1) if images.ndim == 5 else images,)
