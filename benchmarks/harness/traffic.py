"""How fast a layer asks a card's memory for bytes, by counting them."""

import torch

from ...kernels.conv.kernel_route import KernelMethod
from ...kernels.conv.pipeline import Sm80Route
from ...kernels.conv.problem import problem_of
from ...kernels.layout.frames import bytes_of, ceil_div
from ...kernels.runtime.card import Card
from ...vae.network.description import Description
from ...vae.planner.program import fastest_program


def gigabytes_per_second(method: KernelMethod) -> float:
    """With the tensor cores at their peak, on large frames.

    Blocks that run together share their weights and patches through the L2 cache. Nothing else is counted as cached,
    so each frame is read anew for every time tap, with its halo, and the weights for every wave of blocks.
    """
    layer, tile, blocks, speeds = method.layer, method.tile, method.blocks, method.route.card.speeds
    weights, pixels = tile.weights_in_tile(problem_of(layer, tile.arithmetic)), tile.width * tile.height
    # A wave may start and end in the middle of the blocks that share a patch.
    patches = min(blocks.at_once, ceil_div(blocks.at_once - 1, blocks.sharing_pixels) + 1)
    read = min(blocks.at_once, blocks.sharing_pixels) * weights
    read += patches * tile.patch_pixels * layer.in_channels * layer.time_taps
    # The residual, the sums, and a norm in a pass of its own. Pixels are fp32.
    passes = 2 if layer.float_output else 4
    moved = read + passes * blocks.at_once * pixels * min(tile.channels, layer.out_channels)
    flops = 2 * blocks.at_once * pixels * weights / (2 if tile.arithmetic.row_pairs else 1)
    tflops = speeds.fp16_sum_tflops if tile.arithmetic.half_sums else speeds.fp32_sum_tflops
    return moved * bytes_of(method.route.dtype) / flops * tflops * 1000


def most_gigabytes_per_second(description: Description) -> float:
    """Of any layer that takes row pairs on an RTX 3060. It needs no card."""
    route = Sm80Route(Card("GeForce RTX 3060", (8, 6), 28), torch.device("cuda"), torch.bfloat16)
    methods = fastest_program(description, route, is_bounded=lambda _: True).all_methods
    return max(gigabytes_per_second(m) for m in methods if isinstance(m, KernelMethod) and m.arithmetic.row_pairs)
