"""Encoders and pictures for tests."""

import functools

import torch

from comfyui_tacit import load_vae
from comfyui_tacit.vae.families import autoencoder_kl, hunyuan15_encoder, ltx_encoder, seedvr2, wan_encoder
from comfyui_tacit.vae.families.ltx_config import Block, Config
from comfyui_tacit.vae.options import Options

from .checks import poisoned_allocations
from .host_families import FAMILIES, narrow_vae
from .models import CPU

ON_THE_ENGINE = ["Wan 2.1", "Wan 2.2", "LTX 0.9.0", "LTX 0.9.1", "LTX 0.9.5", "LTX 2.0", "LTX 2.3", "HunyuanVideo 1.5"]

_LTX_BLOCKS = (
    Block("compress_space_res", multiplier=2, residual=True),
    Block("res_x"),
    Block("compress_time_res", multiplier=2, residual=True),
    Block("compress_all"),
    Block("res_x_y", multiplier=2),
)
NARROW_ENCODERS = {
    "Wan 2.1": wan_encoder.describe_21(4),
    "Wan 2.2": wan_encoder.describe_22(4),
    "LTX": ltx_encoder.describe(Config(_LTX_BLOCKS, padding_mode="zeros", causal=True, patch=2), width=6),
    "HunyuanVideo 1.5": hunyuan15_encoder.describe((4, 8, 16, 32, 64)),
}
GROUP_NORM_ENCODERS = {
    "Flux 2": autoencoder_kl.describe_encoder(4, (32, 32, 96), has_quant_conv=True, folds=True),
    "SeedVR2": seedvr2.describe_encoder((32, 32, 32, 64)),
}


@functools.cache
def shared_vae(name):
    """A narrow `comfy.sd.VAE` on the CPU, for tests that leave it as it is."""
    return narrow_vae(name)


def library_twin(name, device=CPU, dtype=torch.float32):
    metadata = FAMILIES[name].metadata if name in FAMILIES else None
    return load_vae(shared_vae(name).get_sd(), device, dtype, metadata=metadata)


def pixels_of(frames, height, width, batch=1, channels=3, repeats=()):
    """Each frame in `repeats` is the one before it again."""
    pixels = torch.rand(batch, frames, height, width, channels, generator=torch.Generator().manual_seed(0))
    for frame in sorted(repeats):
        pixels[:, frame] = pixels[:, frame - 1]
    return pixels


def pixels_for(model, frames, height, width, **options):
    """That give a latent of this size."""
    scale, frame_scale = model.description.scale, model.description.frame_scale
    return pixels_of(1 + (frames - 1) * frame_scale, height * scale, width * scale, **options)


def encode_job_of(model, pixels, *options, **named_options):
    return model.encode_job(pixels.unbind(), Options(*options, **named_options))


def encoded(model, pixels, **options):
    with poisoned_allocations():
        return model.encode(pixels, **options)
