"""Decoders and latents for tests."""

import torch
from safetensors.torch import save_file

from comfyui_tacit import Autoencoder, load_vae
from comfyui_tacit.benchmarks.seeded.weights import seeded_weights
from comfyui_tacit.demo.files import LATENT_FILE
from comfyui_tacit.files.latent_file import load_latent
from comfyui_tacit.vae.checkpoint import Checkpoint
from comfyui_tacit.vae.families import autoencoder_kl, hunyuan15, ltx, qwen21, seedvr2
from comfyui_tacit.vae.families.ltx_config import Block, Config
from comfyui_tacit.vae.options import Options

CPU = torch.device("cpu")

LTX_BLOCKS = (
    Block("res_x", noise=True),
    Block("compress_all", multiplier=2, residual=True),
    Block("res_x_y", multiplier=2),
    Block("compress_time"),
    Block("compress_space"),
    Block("res_x", noise=True),
)
EVERY_LTX_BLOCK = ltx.describe(Config(LTX_BLOCKS, timestep=0.05, noise_share=0.025, patch=2), width=6)
NARROW_HUNYUAN_15 = hunyuan15.describe((32, 16, 8, 4, 4))
NARROW_DECODERS = {
    "Flux 2": autoencoder_kl.describe(4, (32, 32, 96), has_quant_conv=True, folds=True),
    "SeedVR2": seedvr2.describe((32, 32, 32, 64)),
    "Qwen-Image 2.1": qwen21.describe(6),
}


def latent_of(frames, height, width, batch=1, channels=16, seed=0):
    return torch.randn(batch, channels, frames, height, width, generator=torch.Generator().manual_seed(seed))


def demo_latent_crop(frames, height, width):
    """From the balloon's stripes on, so that even the smallest is not flat."""
    return load_latent(LATENT_FILE)[:, :, :frames, 8 : 8 + height, 3 : 3 + width].contiguous()


def model_of(weights, device=CPU, dtype=torch.float32):
    return load_vae(weights, device, dtype)


def seeded_model(description, device=CPU, dtype=torch.float32):
    return Autoencoder(Checkpoint(description, seeded_weights(description.weight_shapes)), device, dtype)


def job_of(model, latent, *options, **named_options):
    return model.job(latent, Options(*options, **named_options))


def latent_for(model, frames, height, width, batch=1):
    return latent_of(frames, height, width, batch, model.description.latent_channels)


def save_latent(latent, path):
    save_file({"latent_tensor": latent.contiguous(), "latent_format_version_0": torch.empty(0)}, path)
    return path


def overflowing_fp16(weights):
    """Weights that fit fp16 and push the residual stream beyond it."""
    key = "decoder.upsamples.11.resample.1.weight"
    return weights | {key: weights[key] * 30_000}


def seeded_like(network):
    return seeded_weights({key: tuple(value.shape) for key, value in network.state_dict().items()})


def whole_wan21(width=8):
    """Encoder and decoder, with the names and shapes of ComfyUI's own class."""
    from comfy.ldm.wan.vae import WanVAE

    return seeded_like(WanVAE(dim=width, z_dim=16, temperal_downsample=[False, True, True]))
