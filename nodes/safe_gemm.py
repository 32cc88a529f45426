"""The TacitSafeGEMMModel, TacitSafeGEMMCLIP and TacitSafeGEMMVAE nodes."""

from typing import Any

from ..comfyui import host
from ..comfyui.inputs import CATEGORY, GEMM_ROUTE_INPUT
from ..comfyui.safe_clones import safe_clip, safe_model, safe_vae

_DESCRIPTION = (
    "A copy of the {} that survives cuBLAS errors such as CUBLAS_STATUS_NOT_SUPPORTED, and pads large matrix products "
    "of odd sizes, which run several times faster for it."
)


def _inputs(name: str) -> dict[str, Any]:
    return {
        "required": {name: (name.upper(), {"tooltip": "What to copy. It is left as it was."})},
        "optional": {"route": GEMM_ROUTE_INPUT},
    }


class _SafeGEMM:
    CATEGORY = CATEGORY
    FUNCTION = "protect"
    OUTPUT_TOOLTIPS = ("Use it wherever you used the original.",)


class TacitSafeGEMMModel(_SafeGEMM):
    DESCRIPTION = _DESCRIPTION.format("diffusion model")
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return _inputs("model")

    def protect(self, model: host.Patcher, route: str = "auto") -> tuple[host.Patcher]:
        return (safe_model(model, route),)


class TacitSafeGEMMCLIP(_SafeGEMM):
    DESCRIPTION = "A copy of the text encoder that survives cuBLAS errors such as CUBLAS_STATUS_NOT_SUPPORTED."
    RETURN_TYPES = ("CLIP",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return _inputs("clip")

    def protect(self, clip: host.CLIP, route: str = "auto") -> tuple[host.CLIP]:
        return (safe_clip(clip, route),)


class TacitSafeGEMMVAE(_SafeGEMM):
    DESCRIPTION = _DESCRIPTION.format("VAE")
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return _inputs("vae")

    def protect(self, vae: host.VAE, route: str = "auto") -> tuple[host.VAE]:
        return (safe_vae(vae, route),)
