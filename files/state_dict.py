"""Tensors that the caller already holds, read in the same way as those of a file."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..errors import InputError
from .tensor_file import tensors_in


class StateDict:
    def __init__(self, state: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
        self._tensors, self.metadata = tensors_in(state), metadata
        self.shapes = {key: tuple(tensor.shape) for key, tensor in self._tensors.items()}

    def __str__(self) -> str:
        return "the state dict"

    def read(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        """Copies on the host, so that the caller may change or free its own."""
        return {key: self._copy(key) for key in keys}

    def _copy(self, key: str) -> torch.Tensor:
        tensor = self._tensors[key].detach()
        if tensor.is_meta:
            raise InputError(f"{key} is on the meta device, and has no values. Load or un-offload the weights first.")
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
            raise InputError(f"{key} is quantised, sharded or sparse. Give plain fp32, bf16 or fp16 tensors.")
        return tensor.to("cpu", copy=True)
