"""How much arithmetic a call does, and how fast this card does such arithmetic at best."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from .measure import seconds_each

_SIDE, _SUSTAINED_SECONDS = 8192, 1
# ComfyUI calls cuDNN directly on some versions of it.
_WEIGHTED = (F.conv3d, F.conv2d, torch.cudnn_convolution, F.linear)


class FlopCount(TorchFunctionMode):
    """Of convolutions, linear layers and attention. Unlike torch's counter it decomposes no call, so the same kernels
    run, and a warm-up can do the counting."""

    flops = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in _WEIGHTED:
            self.flops += 2 * result.numel() * math.prod(args[1].shape[1:])
        elif func is torch.bmm:
            self.flops += 2 * result.numel() * args[0].shape[-1]
        elif func is F.scaled_dot_product_attention:
            self.flops += 2 * (args[0].numel() + result.numel()) * args[1].shape[-2]
        return result


@functools.cache
def sustained_cublas_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Each second, over a run that is long enough for the card to reach its power limit."""
    left, right = torch.randn(2, _SIDE, _SIDE, device=device, dtype=dtype)
    multiply = functools.partial(F.linear, left, right)
    multiply()
    calls = math.ceil(_SUSTAINED_SECONDS / seconds_each(multiply, 1))
    return 2 * _SIDE**3 / seconds_each(multiply, calls)
