"""The three stages of SD 1.5 in ComfyUI, stock and through our nodes. A CPU gets narrow networks."""

from typing import Any

import torch

from ...nodes import NODE_CLASS_MAPPINGS
from .sd15 import sampled, seeded_clip, seeded_unet, seeded_vae

IMAGE_SIDE, _NARROW_IMAGE_SIDE = 256, 32
STAGES = {"CLIP": "text encoder", "Model": "UNet, two steps", "VAE": "VAE decode"}
TOKENS = {"l": [[(token, 1.0) for token in (49406, *range(1000, 1020), *[49407] * 56)]]}


def build(stage: str, device: torch.device, exact: bool = False) -> Any:
    """In the dtypes that ComfyUI chooses on a recent card, or `exact`ly in fp32."""
    narrow = device.type == "cpu"
    if stage == "CLIP":
        return seeded_clip(device, narrow)
    if stage == "Model":
        return seeded_unet(device, torch.float32 if exact or narrow else torch.float16, narrow)
    return seeded_vae(device, torch.float32 if exact or narrow else torch.bfloat16, narrow)


def protected(stage: str, network: Any, **options: str) -> Any:
    node: Any = NODE_CLASS_MAPPINGS[f"TacitSafeGEMM{stage}"]
    [clone] = getattr(node(), node.FUNCTION)(**{stage.lower(): network}, **options)
    return clone


@torch.inference_mode()
def output_of(stage: str, network: Any) -> torch.Tensor:
    if stage == "CLIP":
        return network.encode_from_tokens(TOKENS).cpu()
    narrow = (network.load_device if stage == "Model" else network.device).type == "cpu"
    side = _NARROW_IMAGE_SIDE if narrow else IMAGE_SIDE
    if stage == "Model":
        return sampled(network, side, steps=2, narrow=narrow).cpu()
    return network.decode(torch.randn(1, 4, side // 8, side // 8, generator=torch.Generator().manual_seed(0))).cpu()
