"""`tacit bench gemm`: padding beside torch, our own kernels beside cuBLAS, and what a Safe GEMM node costs."""

import functools
import statistics
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from ..errors import RouteError
from ..kernels.gemm.operations import linear, matmul, matmul_with_report
from ..kernels.safe_gemm.mode import safe_gemm
from ..nodes import TacitSafeGEMMModel
from .broken_cublas import broken_cublas_rows
from .harness.measure import empty_the_gpu, interleaved_ms, measured_row, seconds_of
from .harness.report import Report, Row
from .harness.rivals import import_comfyui
from .seeded.sd15 import sampled, seeded_unet
from .seeded.sd15_stages import IMAGE_SIDE

# M, N and K.
_LARGE_AND_ODD = ((4096, 4095, 4096), (4096, 4096, 4095), (4097, 4097, 4097), (8192, 50257, 768), (32760, 1536, 1537))
_OTHERS = ((4096, 4096, 4096), (4096, 4100, 4100), (4096, 72, 512), (4096, 36, 512), (4096, 9, 512), (1, 3073, 3073))
_SIDE = 4096
_FORCED = (("sm90", torch.float16), ("sm80", torch.float16), ("sm75", torch.float16), ("simt", torch.float32))
_STEP_SIDE, _STEPS, _TURNS = 512, 3, 11


def _operands(device: torch.device, dtype: torch.dtype, rows: int, columns: int, depth: int) -> list[torch.Tensor]:
    x, weight = (torch.randn(size, depth, device=device, dtype=dtype) for size in (rows, columns))
    return [x, weight.mul_(depth**-0.5)]


def _padding_row(device: torch.device, shape: tuple[int, int, int]) -> Row:
    x, weight = _operands(device, torch.float16, *shape)
    ms = interleaved_ms({"torch": lambda: F.linear(x, weight), "Tacit": lambda: linear(x, weight)})
    result, report = matmul_with_report(x, weight.T)
    return {
        **{name: 1000 * ms[name] for name in ms},
        "speed-up": ms["torch"] / ms["Tacit"],
        "route": report.route,
        "padding": report.padding,
        "worst difference": float(result.sub_(F.linear(x, weight)).abs_().max()),
    }


def _padding_rows(device: torch.device) -> list[Row]:
    def rows_of(shapes: tuple[tuple[int, int, int], ...]) -> list[Any]:
        return [measured_row({"M x N x K": "{} x {} x {}".format(*s)}, _padding_row, device, s) for s in shapes]

    odd = rows_of(_LARGE_AND_ODD)
    speed_ups = [row["speed-up"] for row in odd if "speed-up" in row]
    mean = {"speed-up": statistics.geometric_mean(speed_ups)} if speed_ups else {}
    return [*odd, {"M x N x K": "geometric mean of the above", **mean}, *rows_of(_OTHERS)]


def _forced_row(device: torch.device, route: str, dtype: torch.dtype, ours: Any, torchs: Any) -> Row:
    a, b = _operands(device, dtype, _SIDE, _SIDE, _SIDE)
    runs = {"Tacit": functools.partial(ours, a, b, route=route), "cuBLAS": functools.partial(torchs, a, b)}
    try:
        ms = interleaved_ms(runs)
    except RouteError as reason:
        return {"note": str(reason).partition(". ")[0]}
    return {
        **{name: 2 * _SIDE**3 / ms[name] / 1e9 for name in ms},
        "share of cuBLAS": ms["cuBLAS"] / ms["Tacit"],
        "worst difference": float((runs["Tacit"]() - runs["cuBLAS"]()).abs().max()),
    }


def _forced_rows(device: torch.device) -> list[Row]:
    rows = []
    for route, dtype in _FORCED:
        for ours, torchs in ((linear, F.linear), (matmul, torch.matmul)):
            labels = {"route": route, "dtype": str(dtype).removeprefix("torch."), "call": ours.__name__}
            rows.append(measured_row(labels, _forced_row, device, route, dtype, ours, torchs))
    return rows


def _step_rows(device: torch.device) -> list[Row]:
    stock = seeded_unet(device, torch.float16)
    [patched] = TacitSafeGEMMModel().protect(stock)

    def sample_inside_safe_gemm() -> torch.Tensor:
        with safe_gemm():
            return sampled(stock, _STEP_SIDE, _STEPS)

    runs = {
        "stock": lambda: sampled(stock, _STEP_SIDE, _STEPS),
        "Safe GEMM (Model)": lambda: sampled(patched, _STEP_SIDE, _STEPS),
        "TACIT_SAFE_GEMM=1": sample_inside_safe_gemm,
    }
    for run in runs.values():
        run()
    turns: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_TURNS):
        for name, run in runs.items():
            # The host takes longer over the first run after a change of clone, whichever clone it is.
            sampled(patched if name == "Safe GEMM (Model)" else stock, _STEP_SIDE, 1)
            turns[name].append(seconds_of(run))
    ms = {name: 1000 * statistics.median(seconds) / _STEPS for name, seconds in turns.items()}
    rows = {name: {"model": name, "ms": ms[name], "of stock": ms[name] / ms["stock"]} for name in ms}
    # The stock row is a second run, which shows whether torch even repeats its own bits.
    for column, deterministic in (("same bits", False), ("same bits, deterministic torch", True)):
        torch.use_deterministic_algorithms(deterministic, warn_only=True)
        try:
            expected = runs["stock"]()
            for name, run in runs.items():
                rows[name][column] = torch.equal(run(), expected)
        finally:
            torch.use_deterministic_algorithms(False)
    return list(rows.values())


@torch.inference_mode()
def run(report: Report, comfyui_dir: Path | None) -> None:
    torch.manual_seed(0)
    report.add("fp16 linear in us, padding included", _padding_rows(report.device))
    precision = "with TF32" if torch.backends.cuda.matmul.allow_tf32 else "without TF32"
    report.add(
        f"Tacit's own kernels at {_SIDE}^3 in TFLOP/s. cuBLAS runs fp32 {precision}", _forced_rows(report.device)
    )
    if comfyui_dir:
        version = import_comfyui(comfyui_dir)
        title = f"One guided sampler step of SD 1.5 at {_STEP_SIDE}x{_STEP_SIDE} in fp16, in ComfyUI {version}"
        report.add(title, _step_rows(report.device))
        empty_the_gpu()
        title = f"SD 1.5 at {IMAGE_SIDE}x{IMAGE_SIDE} through the Safe GEMM nodes, with cuBLAS broken and cuDNN off"
        report.add(title, broken_cublas_rows(report.device, comfyui_dir))
