"""ComfyUI's own conv3d VAEs other than Wan's, narrow and with seeded weights.

ComfyUI builds each at its published width, from a few telltale keys. So its constructors are narrowed for the moment,
it is given those keys alone, and the weights are seeded afterwards.
"""

import importlib
import math
from typing import NamedTuple

import pytest
import torch

from .models import CPU

_LTX = "comfy.ldm.lightricks.vae.causal_video_autoencoder"
_LTX_KEY = "decoder.up_blocks.0.res_blocks.0.conv1.conv.weight"
_HUNYUAN_15_WIDTHS = {"block_out_channels": [8, 16, 32, 64, 64]}


class Family(NamedTuple):
    latent_channels: int
    telltales: dict
    """Keys by which ComfyUI knows it, with the shapes that it reads."""
    narrowing: dict
    """For a class, by its module and name, the arguments to replace. For a constant, its new value."""


def _ltx(width, *more_keys):
    narrowing = {f"{_LTX}.{part}": {"base_channels": 8} for part in ("Encoder", "Decoder")}
    return Family(128, {_LTX_KEY: (width,), **dict.fromkeys(more_keys, (1,))}, narrowing)


FAMILIES = {
    "LTX 0.9.0": _ltx(512),
    "LTX 0.9.1": _ltx(1024),
    "LTX 0.9.5": _ltx(1024, "encoder.down_blocks.1.conv.conv.bias"),
    "HunyuanVideo 1.5": Family(
        32,
        {"decoder.conv_in.conv.weight": (1, 32)},
        {f"comfy.ldm.hunyuan_video.vae_refiner.{part}": _HUNYUAN_15_WIDTHS for part in ("Encoder", "Decoder")},
    ),
    "HunyuanVideo": Family(
        16,
        {"decoder.conv_in.conv.weight": (1, 16), "post_quant_conv.weight": (1, 16)},
        {f"comfy.ldm.modules.diffusionmodules.model.{part}": {"ch": 32} for part in ("Encoder", "Decoder")},
    ),
    "CogVideoX": Family(
        16,
        {
            "decoder.conv_in.conv.weight": (1, 16),
            "decoder.mid_block.resnets.0.norm1.norm_layer.weight": (1,),
            "encoder.conv_out.conv.weight": (32,),
        },
        {"comfy.ldm.cogvideo.vae.AutoencoderKLCogVideoX": {"block_out_channels": (16, 32, 32, 64), "groups": 8}},
    ),
    "Mochi": Family(
        12,
        {"decoder.blocks.2.blocks.3.stack.5.weight": (1,)},
        {f"comfy.ldm.genmo.vae.model.{part}": {"base_channels": 32} for part in ("Encoder", "Decoder")},
    ),
    "Cosmos": Family(
        16,
        {"decoder.unpatcher3d.wavelets": (1,)},
        {"comfy.ldm.cosmos.vae.CausalContinuousVideoTokenizer": {"channels": 16}},
    ),
    "SeedVR2": Family(
        16,
        {"decoder.up_blocks.2.upsamplers.0.upscale_conv.weight": (1,)},
        {"comfy.ldm.seedvr.vae.BYTEDANCE_BLOCK_OUT_CHANNELS": (32, 32, 64, 64)},
    ),
}


def _narrow(patch, path, replacement):
    module, _, name = path.rpartition(".")
    original = getattr(importlib.import_module(module), name)
    if not isinstance(original, type):
        patch.setattr(path, replacement)
        return
    construct = original.__init__
    patch.setattr(original, "__init__", lambda self, *args, **kwargs: construct(self, *args, **kwargs | replacement))


def _seed(network):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in [*network.named_parameters(), *network.named_buffers()]:
        noise = torch.randn(tensor.shape, generator=generator)
        if "statistics" in name:
            tensor.data = 0.1 * noise + ("std" in name)
        elif isinstance(tensor, torch.nn.Parameter):
            is_gain = name.endswith("gamma") or (name.endswith("weight") and tensor.ndim == 1)
            is_matrix = name.endswith("weight") and tensor.ndim > 1
            tensor.data = noise / math.sqrt(tensor[0].numel()) if is_matrix else 0.1 * noise + is_gain


def narrow_vae(name, device=CPU, dtype=torch.float32):
    """A real `comfy.sd.VAE`."""
    from comfy.sd import VAE

    family = FAMILIES[name]
    with pytest.MonkeyPatch.context() as patch:
        for path, replacement in family.narrowing.items():
            _narrow(patch, path, replacement)
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *_, **__: ([], []))
        vae = VAE({key: torch.empty(shape) for key, shape in family.telltales.items()}, device, dtype=dtype)
    _seed(vae.first_stage_model)
    vae.first_stage_model.to(dtype)
    return vae
