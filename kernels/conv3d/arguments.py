"""Checks the arguments of `conv3d`, and turns them into a Problem."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...errors import InputError
from ..conv.problem import PADDING_MODES, Axis, Problem, Storage
from ..layout.frames import RUN
from ..layout.tensors import as_autocast_wants

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
_AXIS_NAMES = ("frames", "height", "width")


class Call(NamedTuple):
    """A checked call. The tensors have a batch and three axes, even where the caller's had not."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    problem: Problem
    padding: tuple[tuple[int, int], ...]
    channels_last: bool
    added_dims: tuple[int, ...]


def _whole_number(value: Any, name: str, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name} takes whole numbers, not {value!r}.") from None
    if number < least:
        raise InputError(f"{name} must be at least {least}, not {number}.")
    return number


def _for_each_axis(value: Any, name: str, axes: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, axes):
        raise InputError(f"{name} takes one value, or one for each of {', '.join(_AXIS_NAMES[-axes:])}; got {value!r}.")
    return values * (axes // len(values))


def _padding_pair(value: Any) -> tuple[int, int]:
    pair = value if isinstance(value, list | tuple) else (value, value)
    if len(pair) != 2:
        raise InputError(f"An axis takes one padding, or a pair of (before, after); got {value!r}.")
    return _whole_number(pair[0], "padding", 0), _whole_number(pair[1], "padding", 0)


def _padding_pairs(padding: Padding, reaches: list[int], strides: list[int]) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        return [_padding_pair(value) for value in _for_each_axis(padding, "padding", len(reaches))]
    if padding == "valid":
        return [(0, 0)] * len(reaches)
    if padding != "same":
        raise InputError(f'padding takes numbers, pairs of numbers, "same" or "valid", not {padding!r}.')
    if max(strides) > 1:
        raise InputError('padding "same" needs a stride of 1. Give the padding as numbers.')
    return [(reach // 2, reach - reach // 2) for reach in reaches]


def _axis(mode: str, name: str, length: int, taps: int, stride: int, dilation: int, padding: tuple[int, int]) -> Axis:
    span, padded = (taps - 1) * dilation + 1, length + sum(padding)
    if span > padded:
        raise InputError(f"The kernel spans {span} in {name}, but the input has {padded} with its padding. Pad more.")
    if mode == "reflect" and max(padding) >= length:
        raise InputError(f"Cannot reflect {max(padding)} in {name}, which is {length}. Pad less, or replicate.")
    return Axis(length, (padded - span) // stride + 1, taps, stride, dilation, padding[0])


def _check_kinds(tensors: dict[str, Any]) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"{name} must be a torch tensor, not a {type(tensor).__name__}.")
        if not tensor.is_floating_point() or tensor.element_size() < 2 or tensor.layout != torch.strided:
            raise InputError(f"{name} must be dense 16, 32 or 64-bit floating point, not {tensor.dtype}. Convert it.")


def _check_agreement(tensors: dict[str, torch.Tensor], groups: int) -> None:
    x, weight, bias = tensors["x"], tensors["weight"], tensors.get("bias")
    for name, tensor in tensors.items():
        if (tensor.device, tensor.dtype) != (x.device, x.dtype):
            raise InputError(
                f"x is {x.dtype} on {x.device}, but {name} is {tensor.dtype} on {tensor.device}. Convert one."
            )
    shapes = f"x is {tuple(x.shape)} and weight is {tuple(weight.shape)}"
    if weight.ndim not in (4, 5) or x.ndim not in (weight.ndim - 1, weight.ndim):
        raise InputError(
            f"{shapes}. They must be (batch, channels, frames, height, width) and (out, in / groups, frames, height, "
            "width); leave out the frames of both for a 2-D convolution."
        )
    channels, *sides = x.shape[1 - weight.ndim :]
    if 0 in (channels, *sides, *weight.shape):
        raise InputError(f"{shapes}, but only the batch may be empty.")
    if channels != weight.shape[1] * groups:
        raise InputError(f"{shapes}: with groups={groups}, x needs {weight.shape[1] * groups} channels.")
    if len(weight) % groups:
        raise InputError(f"The {len(weight)} filters of weight cannot be shared evenly among {groups} groups.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise InputError(f"bias is {tuple(bias.shape)}, but needs one value for each of the {len(weight)} filters.")


def _storage(out_channels: int, channels_last: bool) -> Storage:
    return Storage.RUNS if channels_last and out_channels % RUN == 0 else Storage.ELEMENTS


def with_layout(call: Call, channels_last: bool) -> Call:
    """The same call, for a result in the given layout whatever that of `x` is."""
    problem = dataclasses.replace(call.problem, storage=_storage(call.problem.out_channels, channels_last))
    return call._replace(problem=problem, channels_last=channels_last)


def checked_call(
    x: Any, weight: Any, bias: Any, stride: Sizes, padding: Padding, dilation: Sizes, groups: int, padding_mode: str
) -> Call:
    if padding_mode not in PADDING_MODES:
        raise InputError(f"There is no padding_mode {padding_mode!r}. Choose one of: {', '.join(PADDING_MODES)}.")
    groups = _whole_number(groups, "groups", 1)
    tensors = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    _check_kinds(tensors)
    tensors = {name: as_autocast_wants(tensor) for name, tensor in tensors.items()}
    _check_agreement(tensors, groups)
    x, weight = tensors["x"], tensors["weight"]

    count = weight.ndim - 2
    strides, dilations = (
        [_whole_number(value, name, 1) for value in _for_each_axis(values, name, count)]
        for name, values in (("stride", stride), ("dilation", dilation))
    )
    reaches = [(taps - 1) * step for taps, step in zip(weight.shape[2:], dilations, strict=True)]
    pairs = _padding_pairs(padding, reaches, strides)

    added_dims = []
    if x.ndim < weight.ndim:
        x, added_dims = x[None], [0]
    if count == 2:
        x, weight, added_dims = x.unsqueeze(2), weight.unsqueeze(2), [*added_dims, 2]
        strides, dilations, pairs = [1, *strides], [1, *dilations], [(0, 0), *pairs]

    by_axis = zip(_AXIS_NAMES, x.shape[2:], weight.shape[2:], strides, dilations, pairs, strict=True)
    time, height, width = (_axis(padding_mode, *values) for values in by_axis)
    out_channels = len(weight) // groups
    channels_last = x.stride(1) == 1 and not x.is_contiguous()
    storage = _storage(out_channels, channels_last)
    problem = Problem(time, height, width, weight.shape[1], out_channels, len(x), groups, padding_mode, storage)
    return Call(x, weight, tensors.get("bias"), problem, tuple(pairs), channels_last, tuple(added_dims))
