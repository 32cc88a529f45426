"""Running one object's calls under the mode only when they need it, since the mode slows every torch call a little."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..gemm.failures import recoverable_cause
from ..gemm.operations import matmul
from ..gemm.router import check_gemm_route_name
from ..gemm.routes import GEMM_ROUTES
from .cublas_check import cublas_fails_on
from .mode import routing

Result = TypeVar("Result")
_PADDED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Guard:
    def __init__(self, route: str, device: torch.device, dtype: torch.dtype, merits_padding: bool = False) -> None:
        """A forced route that cannot serve `dtype` raises here, and not after minutes of sampling."""
        check_gemm_route_name(route)
        if route != "auto":
            ones = torch.ones(8, 8, device=device, dtype=dtype)
            matmul(ones, ones, route=route)
        self._route, self._stays_on = route, route != "auto" or merits_padding
        self._device_type = device.type

    def run(self, device: torch.device, call: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """`call` may be made twice."""
        if not self._stays_on and not cublas_fails_on(device):
            try:
                return call(*args, **kwargs)
            except RuntimeError as error:
                if not recoverable_cause(error):
                    raise
            self._stays_on = True
        with routing(self._route_for):
            return call(*args, **kwargs)

    def _route_for(self, operand: torch.Tensor) -> str:
        """A run has a few products that a forced route cannot serve, such as a LoRA's in fp32 or some on the CPU."""
        kernels = GEMM_ROUTES.get(self._route)
        dtypes = kernels.dtypes if kernels else _PADDED_DTYPES
        serves = self._route == "torch" or (operand.dtype in dtypes and operand.device.type == self._device_type)
        return self._route if serves else "auto"
