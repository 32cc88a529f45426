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


def working_dtype(operand: torch.Tensor, device: torch.device) -> torch.dtype:
    """Most CPUs take hundreds of times as long in 16 bits. A card sums in fp32 too, and rounds the result."""
    return torch.float32 if device.type == "cpu" and operand.element_size() == 2 else operand.dtype


def widening_note(operand: torch.Tensor, dtype: torch.dtype) -> list[str]:
    """Lines for a report."""
    return ["computed in fp32, because 16 bits are slow on a CPU"] * (dtype != operand.dtype)
