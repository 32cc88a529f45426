"""Checks for a process whose cuBLAS fails. Their references come from the CPU."""

import pytest
import torch

from comfyui_tacit import int_mm, safe_gemm, scaled_mm
from comfyui_tacit.benchmarks.seeded.weights import seeded_wan21
from comfyui_tacit.doctor.cublas import check_cublas
from comfyui_tacit.kernels.runtime.card import card_of

from .checks import assert_same_pixels, assert_within_rounding
from .emulator import RTX_4090
from .models import latent_of, model_of
from .routes import BF16, CPU, FP16, FP32
from .torch_calls import CONVOLUTIONS, PRODUCTS, assert_right, expected_of, source


@torch.inference_mode()
def check_torchs_calls(device):
    for name, call in (PRODUCTS | CONVOLUTIONS).items():
        for dtype in (FP32, FP16) if name in PRODUCTS else (FP32,):
            print(name, dtype)
            with safe_gemm():
                result = call(source(device, dtype))
            assert_right(result, expected_of(call, dtype), dtype)
    for name in ("linear", "bmm", "einsum", "attention", "mv", "conv2d"):
        with pytest.raises(RuntimeError, match="CUBLAS_STATUS_NOT_SUPPORTED"):
            (PRODUCTS | CONVOLUTIONS)[name](source(device, FP32))


def check_quantised_products_and_the_doctor(device):
    r = source(CPU, FP32)
    a, b = r(33, 2064), r(48, 2064).T
    whole = [(60 * matrix).clamp(-128, 127).to(torch.int8) for matrix in (a, b)]
    result = int_mm(*(matrix.to(device) for matrix in whole))
    assert torch.equal(result.cpu().double(), whole[0].double() @ whole[1].double())

    small, half = [matrix.to(torch.float8_e4m3fn) for matrix in (a, b)], torch.tensor(0.5, device=device)
    result = scaled_mm(*(matrix.to(device) for matrix in small), half, half, out_dtype=BF16)
    assert_within_rounding(result.cpu(), small[0].double() @ small[1].double() / 4, BF16, roundings=2)

    finding = check_cublas(device, card_of(device) or RTX_4090)
    print(finding)
    assert finding.status == "fault"
    assert all(words in finding.detail for words in ("fp32 (", "fp16 (", "NOT_SUPPORTED", "libcublasLt.so"))


def check_our_decoder(device):
    weights, latent = seeded_wan21(width=8), latent_of(2, 3, 5)
    expected = model_of(weights).decode(latent)
    for route in ("auto", "torch"):
        print("route", route)
        assert_same_pixels(model_of(weights, device).decode(latent, route=route), expected, 1e-3)
