"""Running one object's calls under the mode only when they need it, since the mode slows every torch call a little."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..gemm_routes import GEMM_ROUTES
from .cublas_check import cublas_fails_on
from .failures import recoverable_cause
from .mode import routing
from .operations import matmul
from .router import check_gemm_route_name

Result = TypeVar("Result")


class Guard:
    def __init__(self, route: str, device: torch.device, dtype: torch.dtype, merits_padding: bool = False) -> None:
        """A forced route that cannot serve `dtype` raises here, and not after minutes of sampling."""
        check_gemm_route_name(route)
        if route != "auto":
            ones = torch.ones(8, 8, device=device, dtype=dtype)
            matmul(ones, ones, route=route)
        self._route, self._stays_on = route, route != "auto" or merits_padding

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

    def _route_for(self, dtype: torch.dtype) -> str:
        """An fp16 model has a few fp32 products, such as a LoRA's, which tensor cores cannot serve."""
        kernels = GEMM_ROUTES.get(self._route)
        return "auto" if kernels and dtype not in kernels.dtypes else self._route
