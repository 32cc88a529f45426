"""The TacitAccelerateVAE node."""

from typing import Any

from ..comfyui import host
from ..comfyui.accelerated_vae import accelerated
from ..comfyui.inputs import CATEGORY
from ..comfyui.node_text import show
from ..comfyui.vae_options import DECODE_INPUTS, options_from_inputs
from ..log import collected_warnings


class TacitAccelerateVAE:
    DESCRIPTION = (
        "A copy of a VAE that decodes and encodes through Tacit in any node: faster and without seams for Wan, LTX, "
        "Qwen-Image, Flux, SDXL, SeedVR2 and others. Any other video VAE keeps its own code, and decodes with "
        "Tacit's conv3d where that helps. Audio VAEs pass through unchanged."
    )
    CATEGORY = CATEGORY
    FUNCTION = "accelerate"
    RETURN_TYPES = ("VAE",)
    OUTPUT_TOOLTIPS = ("Decodes and encodes through Tacit.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"vae": ("VAE", {"tooltip": "The VAE to copy. It is left as it was."})},
            "optional": dict(DECODE_INPUTS),
        }

    def accelerate(
        self,
        vae: host.VAE,
        route: str = "auto",
        vram_budget: float = 0.0,
        decoder_seed: int = 0,
        algorithm: str = "auto",
    ) -> tuple[host.VAE]:
        options = options_from_inputs(route, vram_budget, decoder_seed, algorithm)
        with collected_warnings() as warnings:
            result = accelerated(vae, options)
        show("\n".join(warnings) or "Ready. The nodes that use this VAE show what ran.")
        return (result,)
