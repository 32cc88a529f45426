"""The TacitVAEEncode node."""

from typing import Any

import torch

from ..comfyui import host
from ..comfyui.encoding import encode
from ..comfyui.inputs import ALGORITHM_INPUT, BUDGET_INPUT, CATEGORY, ROUTE_INPUT
from ..comfyui.vae_options import options_from_inputs


class TacitVAEEncode:
    DESCRIPTION = (
        "A faster VAE Encode for Wan, LTX, Qwen-Image, Flux, SDXL, SeedVR2 and others that fits small cards "
        "without seams. Any other VAE encodes the stock way."
    )
    CATEGORY = CATEGORY
    FUNCTION = "encode"
    RETURN_TYPES = ("LATENT",)
    OUTPUT_TOOLTIPS = ("The latent of all the frames as one clip.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "pixels": ("IMAGE", {"tooltip": "One picture, or the frames of one clip."}),
                "vae": ("VAE", {"tooltip": "The VAE that belongs to the model which will take the latent."}),
            },
            "optional": {"route": ROUTE_INPUT, "vram_budget": BUDGET_INPUT, "algorithm": ALGORITHM_INPUT},
        }

    def encode(
        self,
        pixels: torch.Tensor,
        vae: host.VAE,
        route: str = "auto",
        vram_budget: float = 0.0,
        algorithm: str = "auto",
    ) -> tuple[dict[str, torch.Tensor]]:
        return ({"samples": encode(vae, pixels, options_from_inputs(route, vram_budget, 0, algorithm))},)
