"""How a step's values are made from a checkpoint's weights. It happens on the host, once, as each layer is packed."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from ...errors import UnknownVAEError
from ...files.tensor_file import Shape
from ...kernels.gemm.operations import matmul
from ...kernels.layout.tensors import without_autocast

Weights = Mapping[str, torch.Tensor]
Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Affine:
    """What a norm multiplies by and then adds."""

    stored: Mapping[str, Shape]
    read: Callable[[Weights], Pair]
    zero_shift: bool = False


@dataclass(frozen=True, eq=False)
class Filters:
    shape: Shape
    """(O, I, T, H, W)."""
    stored: Mapping[str, Shape]
    read: Callable[[Weights, torch.dtype], Pair]
    """Weight and bias. The dtype is the one that the weight will be rounded to."""


def renamed(key: str, patterns_and_replacements: Iterable[tuple[str, str]]) -> str:
    for pattern, replacement in patterns_and_replacements:
        key = re.sub(pattern, replacement, key)
    return key


def stored_gain(key: str, shape: Shape) -> Affine:
    return Affine(
        {key: shape}, lambda weights: (weights[key].flatten(), weights[key].new_zeros(shape[0])), zero_shift=True
    )


def stored_gain_and_shift(name: str, channels: int) -> Affine:
    gain, shift = f"{name}.weight", f"{name}.bias"
    return Affine(dict.fromkeys((gain, shift), (channels,)), lambda weights: (weights[gain], weights[shift]))


def unit_gain(channels: int) -> Affine:
    return Affine(
        {}, lambda _: (torch.ones(channels, device="cpu"), torch.zeros(channels, device="cpu")), zero_shift=True
    )


def stored_filters(name: str, shape: Shape) -> Filters:
    """`<name>.weight` and `<name>.bias`. A weight of (O, I, H, W) sees a single frame."""
    full = shape if len(shape) == 5 else (*shape[:2], 1, *shape[2:])
    stored = {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return Filters(full, stored, lambda weights, _: (weights[f"{name}.weight"].reshape(full), weights[f"{name}.bias"]))


def stored_cube(name: str, filters: int, channels_in: int) -> Filters:
    """A 3x3x3 convolution within a module that pads for it."""
    return stored_filters(f"{name}.conv", (filters, channels_in, 3, 3, 3))


def _changed(filters: Filters, change: Callable[[torch.Tensor, torch.Tensor, torch.dtype], Pair]) -> Filters:
    return replace(filters, read=lambda weights, dtype: change(*filters.read(weights, dtype), dtype))


def side_by_side(*parts: Filters) -> Filters:
    def read(weights: Weights, dtype: torch.dtype) -> Pair:
        weight, bias = map(torch.cat, zip(*(part.read(weights, dtype) for part in parts), strict=True))
        return weight, bias

    stored = {key: shape for part in parts for key, shape in part.stored.items()}
    return Filters((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), stored, read)


def picked(filters: Filters, count: int, source_of: Callable[[torch.Tensor], torch.Tensor]) -> Filters:
    """`count` filters, of which number i is number `source_of(i)` of `filters`."""

    def pick(weight: torch.Tensor, bias: torch.Tensor, _: torch.dtype) -> Pair:
        sources = source_of(torch.arange(count, device=weight.device))
        return weight.index_select(0, sources), bias[sources]

    return replace(_changed(filters, pick), shape=(count, *filters.shape[1:]))


def plus_input(filters: Filters, channel_of: Callable[[torch.Tensor], torch.Tensor], time_tap: int = -1) -> Filters:
    """Filter i also adds the input's channel `channel_of(i)`. As a weight of 1, such a shortcut costs nothing."""

    def add(weight: torch.Tensor, bias: torch.Tensor, dtype: torch.dtype) -> Pair:
        own = torch.arange(len(weight), device=weight.device)
        centre = (own, channel_of(own), time_tap, weight.shape[3] // 2, weight.shape[4] // 2)
        summed = weight.to(dtype, copy=True)
        summed[centre] = (weight[centre].double() + 1).to(dtype)
        return summed, bias

    return _changed(filters, add)


def for_a_repeated_frame(filters: Filters) -> Filters:
    """One time tap that does the work of all, where all read the same frame."""
    summed = _changed(filters, lambda weight, bias, _: (weight.sum(2, keepdim=True, dtype=torch.float32), bias))
    return replace(summed, shape=(*filters.shape[:2], 1, *filters.shape[3:]))


def last_time_tap(filters: Filters) -> Filters:
    """All that matters where earlier taps read zeros."""
    sliced = _changed(filters, lambda weight, bias, _: (weight[:, :, -1:], bias))
    return replace(sliced, shape=(*filters.shape[:2], 1, *filters.shape[3:]))


def after_affine(name: str, filters: Filters) -> Filters:
    """Pointwise filters whose input is first scaled by `<name>.weight` and shifted by `<name>.bias`."""
    keys = (f"{name}.weight", f"{name}.bias")

    def read(weights: Weights, dtype: torch.dtype) -> Pair:
        weight, bias, gain, shift = (x.float() for x in (*filters.read(weights, dtype), *(weights[k] for k in keys)))
        return weight * gain.view(-1, 1, 1, 1), bias + (weight.flatten(1) * shift).sum(1)

    return Filters(filters.shape, {**filters.stored, **dict.fromkeys(keys, filters.shape[1:2])}, read)


def first_of(filters: Filters, count: int) -> Filters:
    return picked(filters, count, lambda index: index)


def over_patches(filters: Filters) -> Filters:
    """For an input in which each pixel's channels hold its whole square of taps, as (channel, column, row)."""
    count, channels_in, time_taps, side, _ = filters.shape
    shape = (count, channels_in * side**2, time_taps, 1, 1)
    return replace(
        _changed(filters, lambda weight, bias, _: (weight.transpose(2, 4).reshape(shape), bias)), shape=shape
    )


def in_space_then_time(spatial: Filters, temporal: Filters) -> Filters:
    """One set of filters that does the work of both. The second must read no padding."""

    def read(weights: Weights, dtype: torch.dtype) -> Pair:
        first, first_bias, second, bias = (x.float() for part in (spatial, temporal) for x in part.read(weights, dtype))
        with without_autocast(first.device):
            by_time_tap = matmul(second.flatten(2).mT.flatten(0, 1), first.flatten(1))
        weight = by_time_tap.view(len(second), -1, spatial.shape[1], *spatial.shape[3:]).transpose(1, 2)
        return weight, bias + (second.sum((2, 3, 4)) * first_bias).sum(1)

    shape = (temporal.shape[0], spatial.shape[1], temporal.shape[2], *spatial.shape[3:])
    return Filters(shape, {**spatial.stored, **temporal.stored}, read)


def constant_one(channels_in: int) -> Filters:
    shape = (1, channels_in, 1, 1, 1)
    return Filters(shape, {}, lambda *_: (torch.zeros(shape, device="cpu"), torch.ones(1, device="cpu")))


def split_then_convolved(split: Filters, filters: Filters) -> tuple[Filters, Filters]:
    """Pointwise filters that split each pixel 2x2 and zero-padded 3x3 filters after them, as filters with near taps.

    The first result reads the small frames. The second adds what the split's bias gives, which differs at the border:
    it reads a frame of ones. The first frame must be repeated before the clip.
    """

    def composed(weights: Weights, of_bias: bool) -> Pair:
        first, first_bias, second, bias = (
            x.float() for own in (split, filters) for x in own.read(weights, torch.float32)
        )
        if of_bias:
            first, second, bias = first_bias, second.sum(2, keepdim=True), torch.zeros_like(bias)
        first, second = first.reshape(2, 2, filters.shape[1], -1), second.permute(3, 4, 0, 2, 1)
        weight = second.new_zeros(2, 2, 3, 3, *second.shape[2:4], first.shape[3])
        for row, column, tap_y, tap_x in itertools.product(range(2), range(2), range(3), range(3)):
            (y, part_y), (x, part_x) = divmod(row + tap_y + 1, 2), divmod(column + tap_x + 1, 2)
            with without_autocast(first.device):
                product = matmul(second[tap_y, tap_x].flatten(0, 1), first[part_y, part_x])
            weight[row, column, y, x] += product.view(weight.shape[4:])
        return weight.permute(0, 1, 4, 6, 5, 2, 3).flatten(0, 2), bias.repeat(4)

    count, stored = 4 * filters.shape[0], {**split.stored, **filters.stored}
    return (
        Filters((count, split.shape[1], *filters.shape[2:]), stored, lambda weights, _: composed(weights, False)),
        Filters((count, 1, 1, 3, 3), stored, lambda weights, _: composed(weights, True)),
    )


def folding(channels_in: int, channels: int, frames: int = 1, side: int = 1, channel_last: bool = False) -> Filters:
    """Lines up a block of pixels by (channel, frame, row, column), and gives each filter the mean of an equal share.

    With `channel_last`, the order is (frame, row, column, channel).
    """
    share, rest = divmod(channels_in * frames * side**2, max(1, channels))
    if rest or not channels:
        raise UnknownVAEError(f"it folds {channels_in} channels into {channels}, which does not come out even")

    def read(_: Weights, dtype: torch.dtype) -> Pair:
        means = (torch.eye(channels, dtype=dtype, device="cpu") / share).repeat_interleave(share, dim=1)
        block = (frames, side, side)
        weight = means.view(channels, *block, -1).movedim(-1, 1) if channel_last else means.view(channels, -1, *block)
        return weight, torch.zeros(channels, device="cpu")

    return Filters((channels, channels_in, frames, side, side), {}, read)
