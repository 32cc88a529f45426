"""The noise that some decoders add. It is drawn whole on the CPU, so no tile, chunk or card can change it."""

import numbers
import random

import torch

from ...errors import InputError
from ..network.recipes import Shape, Weights
from ..network.steps import LatentScaling


def check_seed(seed: object) -> None:
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**64:
        raise InputError(f"The seed must be a whole number from 0 to 2^64 - 1, not {seed!r}.")


def seeded_noise(seed: int, purpose: str, shape: Shape) -> torch.Tensor:
    # torch's generator ignores all but 32 bits of a seed.
    generator = torch.Generator("cpu").manual_seed(random.Random(f"{seed} {purpose}").getrandbits(32))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def scaled_latent(frames: torch.Tensor, scaling: LatentScaling, weights: Weights, seed: int) -> torch.Tensor:
    """`frames` is (T, h, w, C)."""
    frames = frames.to("cpu", torch.float32, memory_format=torch.contiguous_format, copy=True)
    if scaling.noise_share:
        frames.lerp_(seeded_noise(seed, "latent", frames.shape), scaling.noise_share)
    return frames.mul_(weights[scaling.deviation_key]).add_(weights[scaling.mean_key])
