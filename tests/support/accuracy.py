"""The rule for a whole decode: no further from fp32 than the stock decoder is in the same dtype."""

import contextlib

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from comfyui_tacit.benchmarks.harness import rivals
from comfyui_tacit.benchmarks.harness.measure import error_against

from .checks import assert_same_pixels, on_route, poisoned_allocations
from .models import model_of
from .routes import GPU, opened


def assert_no_worse(stock, *ours):
    for error in ours:
        assert error.whole <= stock.whole
        assert error.worst_frame <= stock.worst_frame
        # The largest of many random errors varies too much to compare exactly.
        assert error.worst_pixel <= 1.5 * stock.worst_pixel


def assert_no_worse_than_stock(weights, latent, way, algorithm="auto", share=1):
    """`share` is how much of stock's error is allowed."""
    dtype = way.dtype
    opened(way, [])
    with on_route(way.name), poisoned_allocations():
        frames = model_of(weights, GPU, dtype).decode(latent, route=way.name, algorithm=algorithm)
    # With one pixel to a frame, diffusers' strides make torch's fused attention raise.
    with sdpa_kernel(SDPBackend.MATH) if latent.shape[-2:] == (1, 1) else contextlib.nullcontext():
        reference = rivals.reference_frames(weights, latent.to(GPU)).cpu()
        stock_vae = torch.nn.Module.to(rivals.diffusers_vae(weights), GPU, dtype)
        stock = error_against(reference, rivals.as_frames(stock_vae.decode(latent.to(GPU, dtype)).sample))
    ours = error_against(reference, frames)
    assert frames.shape == reference.shape
    if dtype == torch.float32:
        # The reference is this stock decode without TF32, so only rounding separates the two.
        assert ours.worst_pixel <= 1e-4
    assert ours.whole <= share * stock.whole
    assert ours.worst_frame <= share * stock.worst_frame
    # The largest of many random errors varies too much to compare exactly.
    assert ours.worst_pixel <= 1.5 * stock.worst_pixel


def assert_emulation_no_worse_than_stock(weights, latent, way):
    """Emulation takes only a few pixels, which is too few to compare the worst of them."""
    with on_route(way.name), poisoned_allocations():
        frames = model_of(weights, dtype=way.dtype).decode(latent, route=way.name)
    reference = rivals.reference_frames(weights, latent)
    if way.dtype == torch.float32:
        assert_same_pixels(frames, reference)
    else:
        stock = torch.nn.Module.to(rivals.diffusers_vae(weights), way.dtype).decode(latent.to(way.dtype)).sample
        assert error_against(reference, frames).whole <= error_against(reference, rivals.as_frames(stock)).whole
