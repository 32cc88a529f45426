"""Our own matrix products, none of which calls cuBLAS."""

import torch

from ..runtime.trust import trusted
from . import self_test
from .pipeline import SimtGemm, Sm75Gemm, Sm80Gemm
from .route import GemmRoute
from .sm90 import Sm90Gemm

GEMM_ROUTES: dict[str, type[GemmRoute]] = {route.name: route for route in (Sm90Gemm, Sm80Gemm, Sm75Gemm, SimtGemm)}
"""Fastest first."""


def trusted_gemm(name: str, device: torch.device, dtype: torch.dtype) -> GemmRoute:
    """The route, once it has passed its self-test on this device. The error says why not, as a clause."""
    return trusted(GEMM_ROUTES[name], device, dtype, self_test.check_known_product)
