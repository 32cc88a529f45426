"""ComfyUI's own VAEs, narrow and with seeded weights.

ComfyUI builds most at their published width whatever the weights, so their constructors are narrowed for the moment.
"""

import importlib

import pytest
import torch

from comfyui_tacit.benchmarks.seeded import host_families
from comfyui_tacit.benchmarks.seeded.host_vae import seeded_vae

from .models import CPU

_LTX_WIDTH = 8
_NARROW_CONFIG = {"encoder_base_channels": _LTX_WIDTH, "decoder_base_channels": _LTX_WIDTH}

FAMILIES = {
    name: family._replace(config=family.config and family.config | _NARROW_CONFIG)
    for name, family in host_families.FAMILIES.items()
}
"""Where one has `metadata`, an unchanged ComfyUI loads a file of that and the narrow weights."""


def _both_halves(module, **arguments):
    return {f"{module}.{half}": arguments for half in ("Encoder", "Decoder")}


# For a class, by its module and name, the arguments to replace. For a constant, its new value.
_NARROWING = {
    "Wan 2.1": {"comfy.ldm.wan.vae.WanVAE": {"dim": 8}},
    "Wan 2.2": {"comfy.ldm.wan.vae2_2.WanVAE": {"dim": 8, "dec_dim": 8}},
    **dict.fromkeys(
        ("LTX 0.9.0", "LTX 0.9.1", "LTX 0.9.5"),
        _both_halves("comfy.ldm.lightricks.vae.causal_video_autoencoder", base_channels=_LTX_WIDTH),
    ),
    "LTX 2.0": {},
    "LTX 2.3": {},
    "HunyuanVideo 1.5": _both_halves("comfy.ldm.hunyuan_video.vae_refiner", block_out_channels=[8, 16, 32, 64, 64]),
    "HunyuanVideo": _both_halves("comfy.ldm.modules.diffusionmodules.model", ch=32),
    "CogVideoX": {
        "comfy.ldm.cogvideo.vae.AutoencoderKLCogVideoX": {"block_out_channels": (16, 32, 32, 64), "groups": 8}
    },
    "Mochi": _both_halves("comfy.ldm.genmo.vae.model", base_channels=32),
    "Cosmos": {"comfy.ldm.cosmos.vae.CausalContinuousVideoTokenizer": {"channels": 16}},
    "SeedVR2": {"comfy.ldm.seedvr.vae.BYTEDANCE_BLOCK_OUT_CHANNELS": (32, 32, 64, 64)},
    # Widths of 96 make groups of three channels.
    **dict.fromkeys(
        ("SDXL", "Flux 1", "Flux 2"),
        _both_halves("comfy.ldm.modules.diffusionmodules.model", ch=32, ch_mult=[1, 1, 2, 3]),
    ),
    "MiniMax H3": {
        "comfy.ldm.minimax.vae.MiniMaxH3VideoVAE": {
            "ch": 32,
            "ch_mult": (1, 1, 2, 2, 2, 3),
            "tile_size": 48,
            "tile_overlap_min": 16,
        },
        "comfy.ldm.minimax.vae.ViT3DDecoder": {"num_layers": 1, "heads": 1},
    },
}


def _narrow(patch, path, replacement):
    module, _, name = path.rpartition(".")
    original = getattr(importlib.import_module(module), name)
    if not isinstance(original, type):
        patch.setattr(path, replacement)
        return
    construct = original.__init__
    patch.setattr(original, "__init__", lambda self, *args, **kwargs: construct(self, *args, **kwargs | replacement))


def narrow_vae(name, device=CPU, dtype=torch.float32):
    """A real `comfy.sd.VAE`, with the same weights on every device and in every dtype."""
    with pytest.MonkeyPatch.context() as patch:
        for path, replacement in _NARROWING[name].items():
            _narrow(patch, path, replacement)
        return seeded_vae(
            (host_families.WAN_FAMILIES | host_families.GROUP_NORM_FAMILIES | FAMILIES)[name], device, dtype
        )
