"""`tacit bench families`: ComfyUI's other conv3d VAEs, seeded at their published width, in the dtype that it picks."""

import functools
import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..comfyui.host import VAE
from ..comfyui.host_vae import autoencoder_of
from ..errors import UnknownVAEError
from ..kernels.runtime.launch import launch_counts
from ..nodes import TacitVAEDecode
from ..vae.budget import GIB
from ..vae.devices import dtype_name
from ..vae.options import Options
from .budget import allocator_capped_at
from .harness import rivals
from .harness.measure import (
    conv_launches,
    empty_the_gpu,
    error_against,
    failure_columns,
    measured_or_noted,
    median_seconds,
    noting_failure,
    peaks,
    speed_columns,
    widen_to_fp32,
    winograd_column,
)
from .harness.report import Report, Row, size_label
from .harness.work import FlopCount, sustained_cublas_flops
from .seeded.host_families import FAMILIES
from .seeded.host_vae import published_vae, zero_noise

# Width, height and frames.
_SIZES = {
    **{name: (1216, 704, 121) for name in FAMILIES if name.startswith("LTX")},
    "HunyuanVideo 1.5": (848, 480, 49),
    "HunyuanVideo": (832, 480, 33),
    "CogVideoX": (720, 480, 49),
    "Mochi": (848, 480, 25),
    "Cosmos": (1280, 704, 57),
    "SeedVR2": (1280, 720, 9),
}
# A latent's frames, height and width. On the host's modules, route auto leaves small convolutions to cuDNN.
_ERROR_LATENT_ON_ENGINE, _ERROR_LATENT_ON_HOST_MODULES = (3, 8, 12), (3, 32, 48)
_RUNS, _WINOGRAD_RUNS, _ENOUGH_SECONDS = 3, 2, 2
_STOCK, _TACIT, _WINOGRAD = "ComfyUI VAE.decode", "Tacit node", "Tacit node, winograd"


def _latent(vae: VAE, shape: Sequence[int]) -> torch.Tensor:
    return torch.randn(1, vae.latent_channels, *shape, generator=torch.Generator().manual_seed(0))


def _runs_on_engine(vae: VAE) -> bool:
    try:
        autoencoder_of(vae)
    except UnknownVAEError:
        return False
    return True


def _tacit_decode(vae: VAE, latent: torch.Tensor, budget: int = 0, algorithm: str = "auto") -> tuple[torch.Tensor, Row]:
    """The frames, and how they were made."""
    before = launch_counts.copy()
    [frames] = TacitVAEDecode().decode({"samples": latent}, vae, vram_budget=budget / GIB, algorithm=algorithm)
    launched = launch_counts - before
    return frames, {
        "conv launches": conv_launches(launched),
        **(winograd_column(launched) if algorithm == "winograd" else {}),
    }


def _stock_speed(vae: VAE, latent: torch.Tensor) -> Row:
    with FlopCount() as count:
        vae.decode(latent)
    seconds = median_seconds(lambda: vae.decode(latent), _RUNS, _ENOUGH_SECONDS)
    return {"seconds": seconds, **peaks(), "TFLOP": count.flops / 1e12}


def _tacit_speed(vae: VAE, latent: torch.Tensor, budget: int, kept_frames: list[torch.Tensor]) -> Row:
    kept_frames.append(_tacit_decode(vae, latent, budget)[0])
    # The launches are not the warm-up's, which include a route's self-test.
    return speed_columns(lambda: _tacit_decode(vae, latent, budget), _RUNS, _ENOUGH_SECONDS)


def _winograd_speed(vae: VAE, latent: torch.Tensor) -> Row:
    decode = functools.partial(_tacit_decode, vae, latent, algorithm="winograd")
    decode()
    return speed_columns(decode, _WINOGRAD_RUNS, _ENOUGH_SECONDS)


def _speed_within(vae: VAE, latent: torch.Tensor, budget: int, frames: list[torch.Tensor]) -> Row:
    """`frames` holds those of the run with no budget."""
    # If the budget is too small this says so, where the node would also save the latent.
    autoencoder_of(vae).job(latent, Options(budget=budget))
    with allocator_capped_at(budget, vae.device):
        speed = _tacit_speed(vae, latent, budget, frames)
    return {**speed, "same bits": torch.equal(*frames)}


def _work_at_cublas_rate(vae: VAE, teraflop: float) -> Row:
    rate = sustained_cublas_flops(vae.device, vae.vae_dtype) / 1e12
    return {"decoder": f"that work at cuBLAS's {rate:.0f} TFLOP/s", "seconds": teraflop / rate}


def _with_speed_up(row: Row, stock_seconds: float) -> Row:
    if not isinstance(seconds := row.get("seconds"), float):
        return row
    return {"decoder": row["decoder"], "seconds": seconds, "speed-up": stock_seconds / seconds, **row}


def _speed_rows(vae: VAE, size: tuple[int, int, int], on_engine: bool) -> list[Row]:
    def measured(decoder: str, measure: Callable[..., Row], *args: object) -> dict[str, Any]:
        return measured_or_noted({"decoder": decoder}, measure, vae, *args)

    width, height, frame_count = size
    latent_frames, down, across = vae.downscale_ratio
    latent = _latent(vae, (latent_frames(frame_count), height // down, width // across))
    frames: list[torch.Tensor] = []
    stock = measured(_STOCK, _stock_speed, latent)
    tacit = measured(f"{_TACIT}, {'engine' if on_engine else 'host modules'}", _tacit_speed, latent, 0, frames)
    rows: list[Row] = [stock, tacit]
    if on_engine:
        rows.append(measured(_WINOGRAD, _winograd_speed, latent))
    if "seconds" not in stock:
        return rows
    if on_engine and "seconds" in tacit:
        budget = int(stock["peak GiB"] * GIB / 2)
        rows.append(measured(f"{_TACIT}, within {budget / GIB:.2f} GiB", _speed_within, latent, budget, frames))
    rows.append(measured("cuBLAS", _work_at_cublas_rate, stock["TFLOP"]))
    return [_with_speed_up(row, stock["seconds"]) for row in rows]


def _error_rows(vae: VAE, shape: Sequence[int], on_engine: bool) -> list[Row]:
    """This is the last use of `vae`."""
    # Exact in either 16-bit type, as the weights are.
    latent = _latent(zero_noise(vae), shape).bfloat16().half().float()

    def by_tacit(algorithm: str) -> Row:
        frames, launches = _tacit_decode(vae, latent, algorithm=algorithm)
        return {"frames": frames, **launches}

    tacit = [noting_failure({"decoder": _TACIT}, by_tacit, "auto")]
    if on_engine:
        tacit.append(noting_failure({"decoder": _WINOGRAD}, by_tacit, "winograd"))
    stock = noting_failure({"decoder": _STOCK}, lambda: {"frames": vae.decode(latent)})
    with widen_to_fp32(vae):
        reference = vae.decode(latent)
    for row in (stock, *tacit):
        if "frames" in row:
            row.update(error_against(reference, row.pop("frames")).columns())
    return [stock, *tacit]


def _measure(report: Report, name: str) -> None:
    vae = published_vae(name, report.device)
    on_engine, dtype = _runs_on_engine(vae), dtype_name(vae.vae_dtype)
    report.add(f"{name} {size_label(_SIZES[name])} in {dtype}", _speed_rows(vae, _SIZES[name], on_engine))
    shape = _ERROR_LATENT_ON_ENGINE if on_engine else _ERROR_LATENT_ON_HOST_MODULES
    title = f"{name} in {dtype}, error against ComfyUI in fp32, latent {size_label(shape)}"
    report.add(title, _error_rows(vae, shape, on_engine))


@torch.inference_mode()
def run(report: Report, comfyui: Path, names: Sequence[str] | None) -> None:
    report.add("Host", [{"ComfyUI": rivals.import_comfyui(comfyui)}])
    with rivals.stopping_at_lossy_tiles():
        for name in dict.fromkeys(names or FAMILIES):
            try:
                _measure(report, name)
            except Exception as error:  # The other families are still worth having.
                report.add(f"{name} failed", [failure_columns(error)])
            # Dropping a VAE is quicker than having the host copy it off the card.
            gc.collect()
    empty_the_gpu()
