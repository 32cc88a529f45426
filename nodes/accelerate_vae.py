"""The TacitAccelerateVAE node."""

from typing import Any

from ..vae.budget import from_gibibytes
from . import host
from .accelerated_vae import accelerated
from .inputs import BUDGET_INPUT, CATEGORY, ROUTE_INPUT


class TacitAccelerateVAE:
    DESCRIPTION = (
        "A copy of a Wan 2.1, Wan 2.2 or Qwen-Image VAE that decodes faster, and without seams, in any decode node. "
        "Any other VAE passes through unchanged."
    )
    CATEGORY = CATEGORY
    FUNCTION = "accelerate"
    RETURN_TYPES = ("VAE",)
    OUTPUT_TOOLTIPS = ("Decodes through Tacit, and encodes as before.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"vae": ("VAE", {"tooltip": "The VAE to copy. It is left as it was."})},
            "optional": {"route": ROUTE_INPUT, "vram_budget": BUDGET_INPUT},
        }

    def accelerate(self, vae: host.VAE, route: str = "auto", vram_budget: float = 0.0) -> tuple[host.VAE]:
        return (accelerated(vae, route, from_gibibytes(vram_budget)),)
