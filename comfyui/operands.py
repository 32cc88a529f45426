"""Checks what arrives on a TENSOR link, which other packs also use."""

from typing import Any

import torch

from ..errors import InputError
from .reports import describe


def check_operand(name: str, operand: Any, allow_fp8: bool = True) -> None:
    if not isinstance(operand, torch.Tensor):
        raise InputError(
            f"{name} is a {type(operand).__name__}, not a tensor. Wire it to Load Tensor or Random Tensor."
        )
    if not operand.is_floating_point() or (operand.element_size() == 1 and not allow_fp8):
        raise InputError(f"{name} is {describe(operand)}. Save it as fp16, bf16 or fp32.")
