"""Seeded weights and latents in the real architecture."""

import math
from collections.abc import Mapping

import torch

from ...kernels.layout.frames import ceil_div
from ...vae.engine.memory import CPU
from ...vae.families import wan21, wan22
from ...vae.network.description import Description
from ...vae.network.recipes import Shape


def seeded_weights(shapes: Mapping[str, Shape], seed: int = 0, drawn_on: torch.device = CPU) -> dict[str, torch.Tensor]:
    """bf16 weights that keep activations near 1, with biases and gains that a wrong kernel cannot ignore.

    A GPU draws other weights than the CPU does, and far sooner. They are returned on the CPU.
    """
    generator = torch.Generator(drawn_on).manual_seed(seed)
    weights = {}
    for key, shape in sorted(shapes.items()):
        noise = torch.randn(shape, generator=generator, device=drawn_on)
        if key.endswith((".gamma", ".std-of-means", "_std", "_var")) or (key.endswith(".weight") and len(shape) == 1):
            weight = 1 + 0.2 * noise
        elif key.endswith(".bias"):
            weight = 0.1 * noise
        else:
            weight = noise / math.sqrt(math.prod(shape[1:]))
        weights[key] = weight.bfloat16().cpu()
    return weights


def seeded_wan21(width: int = 96, image_channels: int = 3, seed: int = 0) -> dict[str, torch.Tensor]:
    """A decoder, and the one encoder weight from which ComfyUI reads the number of image channels."""
    shapes = wan21.describe(width, image_channels).weight_shapes
    return seeded_weights(shapes | {"encoder.conv1.weight": (width, image_channels, 3, 3, 3)}, seed)


def seeded_wan22(width: int = 256, seed: int = 0) -> dict[str, torch.Tensor]:
    return seeded_weights(wan22.describe(width).weight_shapes, seed)


def seeded_latent(width: int, height: int, frames: int, family: Description | None = None) -> torch.Tensor:
    """The latent of a clip of this size in pixels. The default family is Wan 2.1."""
    family = family or wan21.describe()
    shape = (
        1,
        family.latent_channels,
        ceil_div(frames, family.frame_scale),
        height // family.scale,
        width // family.scale,
    )
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def seeded_pixels(width: int, height: int, frames: int, drawn_on: torch.device = CPU) -> torch.Tensor:
    """(F, H, W, 3) noise in 0..1 on the host. No frame repeats, so none is reused."""
    generator, pixels = torch.Generator(drawn_on).manual_seed(0), torch.empty(frames, height, width, 3, device=CPU)
    for frame in pixels:
        frame.copy_(torch.rand(frame.shape, generator=generator, device=drawn_on))
    return pixels
