"""Weights in the order, and with the swizzle, in which the Hopper convolution copies them to shared memory."""

import torch
import torch.nn.functional as F

from .conv import ConvLayer, ConvWeights
from .conv_sm90_tiles import BLOCK_K, Tile
from .frames import RUN


def fold_upsampling(weight: torch.Tensor) -> torch.Tensor:
    """(O, I, T, 3, 3) on a 2x nearest-upsampled image -> (4, O, I, T, 2, 2) on the image itself.

    Two of three neighbouring taps always land on the same small pixel; which two depends on the output's parity.
    The four kernels are for (row, column) parities (0, 0), (0, 1), (1, 0) and (1, 1).
    """

    def by_parity(kernel: torch.Tensor, dim: int) -> list[torch.Tensor]:
        before, centre, after = kernel.unbind(dim)
        return [torch.stack([before, centre + after], dim), torch.stack([before + centre, after], dim)]

    return torch.stack([kernel for rows in by_parity(weight, -2) for kernel in by_parity(rows, -1)])


def _pad_dim(tensor: torch.Tensor, dim: int, multiple: int) -> torch.Tensor:
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim) + (0, -tensor.shape[dim] % multiple))


def _in_column_order(weight: torch.Tensor) -> torch.Tensor:
    """Reorder (O, ...) so that each lane's wgmma columns are runs of 8 channels; see `Fragment` in the kernel."""
    lanes, pairs_in_run = 4, 4
    return weight.unflatten(0, (-1, lanes, pairs_in_run, 2)).transpose(1, 2).flatten(0, 3)


def _swizzled(weight: torch.Tensor) -> torch.Tensor:
    """Apply the 64-byte swizzle to (..., rows, BLOCK_K): a run's place is XORed with half its row number."""
    runs = weight.unflatten(-1, (-1, RUN))
    row = torch.arange(runs.shape[-3], device=weight.device)[:, None]
    place = torch.arange(runs.shape[-2], device=weight.device)
    return runs[..., row, place ^ (row // 2 % len(place)), :].flatten(-2)


def pack_weights(layer: ConvLayer, tile: Tile, weights: ConvWeights, dtype: torch.dtype) -> ConvWeights:
    if layer.upsample:
        weight, bias = fold_upsampling(weights.weight), weights.bias.expand(4, -1)
    else:
        weight, bias = (part.unflatten(0, (layer.frame_split, -1)) for part in (weights.weight, weights.bias))

    weight = _pad_dim(_pad_dim(weight.to(dtype), 1, tile.channels), 2, BLOCK_K).flatten(0, 1)
    if not tile.float_output:
        weight = _in_column_order(weight)
    # (weight tile, channel, k block, k, t, y, x) -> (weight tile, t, k block, y, x, channel, k)
    weight = weight.unflatten(1, (-1, BLOCK_K)).unflatten(0, (-1, tile.channels)).permute(0, 4, 2, 5, 6, 1, 3)
    return ConvWeights(
        _swizzled(weight).contiguous(),
        _pad_dim(bias, 1, tile.channels).contiguous(),
        _pad_dim(weights.gain, 0, tile.channels).contiguous(),
    )
