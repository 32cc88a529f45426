"""ComfyUI's own SD 1.5 text encoder, UNet and VAE, with seeded weights. `narrow` ones are for tests on a CPU."""

import logging
import math
from typing import Any

import torch

_NARROW_WIDTH = 32


def _seed(network: torch.nn.Module, device: torch.device) -> None:
    """Weights that keep activations near 1. They are rounded to bf16, so that every dtype holds the same network."""
    generator = torch.Generator(device).manual_seed(0)
    for name, parameter in network.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator, device=device)
        if parameter.ndim > 1:
            values = noise / math.sqrt(parameter[0].numel())
        else:
            values = 0.1 * noise + name.endswith("weight")
        parameter.data = values.bfloat16().to(parameter.dtype)


def context_width(narrow: bool) -> int:
    return _NARROW_WIDTH if narrow else 768


def seeded_unet(device: torch.device, dtype: torch.dtype, narrow: bool = False) -> Any:
    from comfy.model_patcher import ModelPatcher
    from comfy.supported_models import SD15

    widths, blocks, depths = ([1, 2], 1, [1, 1]) if narrow else ([1, 2, 4, 4], 2, [1, 1, 1, 0])
    config = SD15(
        SD15.unet_config
        | {
            "image_size": 32,
            "in_channels": 4,
            "out_channels": 4,
            "model_channels": _NARROW_WIDTH if narrow else 320,
            "context_dim": context_width(narrow),
            "channel_mult": widths,
            "num_res_blocks": [blocks] * len(widths),
            "use_spatial_transformer": True,
            "legacy": False,
            "transformer_depth": [depth for depth in depths for _ in range(blocks)],
            "transformer_depth_middle": 1,
            "transformer_depth_output": [depth for depth in depths for _ in range(blocks + 1)],
        }
    )
    config.set_inference_dtype(dtype, None)
    model = config.get_model({}, device=device)
    _seed(model.diffusion_model, device)
    return ModelPatcher(model, load_device=device, offload_device=device)


def seeded_clip(device: torch.device, narrow: bool = False) -> Any:
    """It has no tokenizer."""
    from comfy.sd import CLIP
    from comfy.sd1_clip import SD1ClipModel
    from comfy.supported_models_base import ClipTarget

    sizes = {"hidden_size": _NARROW_WIDTH, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    options = {
        **dict.fromkeys(("load_device", "offload_device", "initial_device"), device),
        "dtype": torch.float16,
        "clip_l_model_config": sizes if narrow else {},
    }
    clip = CLIP(ClipTarget(lambda **_: None, SD1ClipModel), model_options=options)
    _seed(clip.cond_stage_model, device)
    return clip


def seeded_vae(device: torch.device, dtype: torch.dtype, narrow: bool = False) -> Any:
    from comfy.sd import VAE

    structure = {
        "double_z": True,
        "z_channels": 4,
        "resolution": 256,
        "in_channels": 3,
        "out_ch": 3,
        "ch": _NARROW_WIDTH if narrow else 128,
        "ch_mult": [1, 1, 1, 1] if narrow else [1, 2, 4, 4],
        "num_res_blocks": 1 if narrow else 2,
        "attn_resolutions": [],
    }
    # It would list every weight as missing.
    logging.disable(logging.WARNING)
    try:
        vae = VAE({}, device, {"params": {"ddconfig": structure, "embed_dim": 4}}, dtype)
    finally:
        logging.disable(logging.NOTSET)
    _seed(vae.first_stage_model, device)
    return vae


def sampled(model: Any, side: int, steps: int, narrow: bool = False) -> torch.Tensor:
    """The latent of a square image, by Euler steps with guidance."""
    from comfy.sample import sample

    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(1, 4, side // 8, side // 8, generator=generator)
    prompts: list[Any] = [
        [[context, {}]] for context in torch.randn(2, 1, 77, context_width(narrow), generator=generator)
    ]
    return sample(model, noise, steps, 2.0, "euler", "normal", *prompts, torch.zeros_like(noise), disable_pbar=True)
