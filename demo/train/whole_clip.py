"""Runs diffusers' Wan VAE on all frames at once, channels last. Its own loop over chunks is too slow to train with."""

from typing import Any

import torch
import torch.nn.functional as F


def _conv(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Causal in time, and as large in space as its input."""
    frames, height, width = layer.kernel_size
    if frames > 1:
        x = F.pad(x, (0, 0, 0, 0, 0, 0, frames - 1, 0))
    padding = (0, height // 2, width // 2)
    return F.conv3d(x.movedim(-1, 1), layer.weight, layer.bias, padding=padding).movedim(1, -1)


def _norm(layer: Any, x: torch.Tensor) -> torch.Tensor:
    scale = ((x * x).mean(-1, keepdim=True).float() + 1e-12).rsqrt()
    return x * scale.to(x.dtype) * layer.gamma.flatten().to(x.dtype)


def _residual_block(block: Any, x: torch.Tensor) -> torch.Tensor:
    branch = _conv(block.conv1, F.silu(_norm(block.norm1, x)))
    branch = _conv(block.conv2, F.silu(_norm(block.norm2, branch)))
    return branch + (x if block.in_dim == block.out_dim else _conv(block.conv_shortcut, x))


def _attention_block(block: Any, x: torch.Tensor) -> torch.Tensor:
    pixels = _norm(block.norm, x).flatten(2, 3)
    query, key, value = F.linear(pixels, block.to_qkv.weight.flatten(1), block.to_qkv.bias).chunk(3, -1)
    mixed = (query @ key.mT * block.dim**-0.5).softmax(-1) @ value
    return x + F.linear(mixed, block.proj.weight.flatten(1), block.proj.bias).view(x.shape)


def _middle(block: Any, x: torch.Tensor) -> torch.Tensor:
    x = _residual_block(block.resnets[0], x)
    return _residual_block(block.resnets[1], _attention_block(block.attentions[0], x))


def _each_frame(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return layer(x.flatten(0, 1).movedim(-1, 1)).movedim(1, -1).unflatten(0, x.shape[:2])


def _downsample(block: Any, x: torch.Tensor) -> torch.Tensor:
    x = _each_frame(block.resample, x)
    if block.mode == "downsample2d":
        return x
    later = block.time_conv(x.movedim(-1, 1)).movedim(1, -1)
    return torch.cat([x[:, :1], later], 1)


def _upsample(block: Any, x: torch.Tensor) -> torch.Tensor:
    if block.mode == "upsample3d":
        pairs = _conv(block.time_conv, x[:, 1:]).unflatten(-1, (2, -1))
        x = torch.cat([x[:, :1], pairs.movedim(-2, 2).flatten(1, 2)], 1)
    doubled = x[:, :, :, None, :, None].expand(-1, -1, -1, 2, -1, 2, -1).flatten(4, 5).flatten(2, 3)
    return _each_frame(block.resample[1], doubled)


def encode(vae: Any, clips: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and log variance of the latents of (batch, 4n + 1, height, width, 3) clips, for n of 1 or more."""
    encoder = vae.encoder
    x = _conv(encoder.conv_in, clips)
    for block in encoder.down_blocks:
        x = _downsample(block, x) if hasattr(block, "resample") else _residual_block(block, x)
    x = _conv(encoder.conv_out, F.silu(_norm(encoder.norm_out, _middle(encoder.mid_block, x))))
    mean, log_variance = _conv(vae.quant_conv, x).float().chunk(2, -1)
    return mean, log_variance.clamp(-30, 20)


def decode(vae: Any, latents: torch.Tensor) -> torch.Tensor:
    """Not clamped, so that a pixel out of range still has a gradient."""
    decoder = vae.decoder
    x = _middle(decoder.mid_block, _conv(decoder.conv_in, _conv(vae.post_quant_conv, latents)))
    for level in decoder.up_blocks:
        for block in level.resnets:
            x = _residual_block(block, x)
        for block in level.upsamplers or ():
            x = _upsample(block, x)
    return _conv(decoder.conv_out, F.silu(_norm(decoder.norm_out, x))).float()
