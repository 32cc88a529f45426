"""The TacitMatmul node."""

import functools
import math
from typing import Any

import torch

from ..comfyui import host
from ..comfyui.inputs import CATEGORY, GEMM_ROUTE_INPUT, REPORT_TOOLTIP, TENSOR
from ..comfyui.operands import check_operand, widening_note, working_dtype
from ..comfyui.reports import describe, timed, with_report
from ..errors import InputError
from ..kernels.gemm.operations import matmul_with_report
from ..kernels.gemm.product import Product, product_of
from ..vae.devices import choose_device


def _check_operands(**operands: Any) -> None:
    for name, operand in operands.items():
        check_operand(name, operand, allow_fp8=name != "a")


def _checked_product(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> Product:
    product = product_of(a, b)
    if product is None:
        raise InputError(
            f"Cannot multiply {describe(a)} by {describe(b)}. They must be (..., M, K) and (..., K, N), with batch "
            "axes that broadcast. For a layer's weight, which is (N, K), turn transpose_b on."
        )
    if bias is not None and product_of(a, b, bias) is None:
        raise InputError(f"bias is {describe(bias)}, but needs one value for each of {product.b.shape[-1]} columns.")
    return product


class TacitMatmul:
    DESCRIPTION = "Multiplies two tensors by the fastest route that works, and reports the route, padding and time."
    CATEGORY = CATEGORY
    FUNCTION = "multiply"
    RETURN_TYPES = (TENSOR, "STRING")
    RETURN_NAMES = ("tensor", "report")
    OUTPUT_TOOLTIPS = ("(..., M, N), in the dtype of a.", REPORT_TOOLTIP)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        transpose_b = "Turn it on if b is (..., N, K), as the weight of a linear layer is."
        return {
            "required": {
                "a": (TENSOR, {"tooltip": "(..., M, K). Its dtype is the one computed in."}),
                "b": (TENSOR, {"tooltip": "(..., K, N). Batch axes broadcast against those of a."}),
            },
            "optional": {
                "bias": (TENSOR, {"tooltip": "One value for each of the N columns."}),
                "transpose_b": ("BOOLEAN", {"default": False, "tooltip": transpose_b}),
                "route": GEMM_ROUTE_INPUT,
            },
        }

    def multiply(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None = None,
        transpose_b: bool = False,
        route: str = "auto",
    ) -> dict[str, Any]:
        _check_operands(a=a, b=b, **({} if bias is None else {"bias": bias}))
        b, bias = b.to(a), None if bias is None else bias.to(a)
        b = b.mT if transpose_b and b.ndim > 1 else b
        product = _checked_product(a, b, bias)

        device = choose_device(host.compute_device())
        if device.type != "cpu":
            # With room for padded copies.
            host.request_memory(device, 2 * a.element_size() * (a.numel() + b.numel() + math.prod(product.shape)))
        dtype = working_dtype(a, device)
        operands = (a.to(device, dtype), b.to(device, dtype), None if bias is None else bias.to(device, dtype))
        (result, report), seconds = timed(functools.partial(matmul_with_report, *operands, route=route), device)
        result = result.to(host.intermediate_device(), a.dtype)

        lines = [
            f"{describe(a)} times {describe(b)} -> {describe(result)}",
            f"route: {report.route} on {device}" + (f", because {report.reason}" if report.reason else ""),
            f"padding: {report.padding}",
            f"time: {seconds * 1e3:.3f} ms, {product.flops / seconds / 1e12:.3g} TFLOP/s",
            *widening_note(a, dtype),
        ]
        return with_report(result, report="\n".join(lines))
