"""The TacitRandomTensor node."""

from typing import Any

import torch

from ..comfyui.inputs import CATEGORY, REPORT_TOOLTIP, TENSOR
from ..comfyui.reports import describe, with_report
from ..comfyui.sizes import parse_shape
from ..errors import InputError
from ..vae.devices import DTYPES
from ..vae.engine.memory import ResultTooLargeError, new_result

_MAX_SEED = 2**64 - 1
_CPU = torch.device("cpu")


class TacitRandomTensor:
    DESCRIPTION = "A tensor of normally distributed numbers, for trying the operations on any shape."
    CATEGORY = CATEGORY
    FUNCTION = "generate"
    RETURN_TYPES = (TENSOR, "STRING")
    RETURN_NAMES = ("tensor", "report")
    OUTPUT_TOOLTIPS = ("The same numbers for the same inputs, whatever the card.", REPORT_TOOLTIP)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        shape = "Such as 1,16,8,32,32 or 1x16x8x32x32. For Conv3D's x: batch, channels, frames, height, width."
        seed = "Give each tensor its own seed, or they begin with the same numbers."
        dtype = "fp16 runs on every card's tensor cores, bf16 from RTX 30 on, and fp32 without them."
        scale = "The standard deviation. For a weight, 1 / sqrt(input channels x kernel taps) keeps the result near 1."
        return {
            "required": {"shape": ("STRING", {"default": "1,16,8,32,32", "tooltip": shape})},
            "optional": {
                "seed": (
                    "INT",
                    {"default": 0, "min": 0, "max": _MAX_SEED, "control_after_generate": True, "tooltip": seed},
                ),
                "dtype": (list(DTYPES), {"default": "fp16", "tooltip": dtype}),
                "scale": (
                    "FLOAT",
                    {"default": 1.0, "min": 0.0, "max": 1000.0, "step": 0.00001, "tooltip": scale},
                ),
            },
        }

    def generate(self, shape: str, seed: int = 0, dtype: str = "fp16", scale: float = 1.0) -> dict[str, Any]:
        sizes = parse_shape(shape)
        if dtype not in DTYPES:
            raise InputError(f"There is no dtype {dtype!r}. Choose one of: {', '.join(DTYPES)}.")
        try:
            # Drawn in fp32, so that each dtype rounds the same numbers.
            drawn = new_result(sizes, torch.float32, _CPU).normal_(generator=torch.Generator().manual_seed(seed))
            tensor = drawn if dtype == "fp32" else new_result(sizes, DTYPES[dtype], _CPU)
        except (ResultTooLargeError, OverflowError):
            raise InputError(f"A tensor of shape {shape} does not fit in the free RAM. Make it smaller.") from None
        tensor.copy_(drawn.mul_(scale))
        return with_report(tensor, report=f"{describe(tensor)}, seed {seed}, standard deviation {scale:g}")
