"""`tacit bench budget`: time against memory, in bf16 with seeded weights, beside ComfyUI with and without its tiles."""

import collections
import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from ..vae.autoencoder import Autoencoder
from ..vae.budget import GIB
from ..vae.engine.memory import CPU
from ..vae.families import wan21, wan22
from ..vae.job import Job
from ..vae.options import Options
from .harness import rivals
from .harness.contenders import DTYPE, tacit_decoder
from .harness.measure import empty_the_gpu, error_against, measured_row, median_seconds, peaks, seconds_of
from .harness.report import Report, Row, size_label
from .seeded.weights import seeded_latent, seeded_wan21, seeded_wan22


class _Case(NamedTuple):
    size: tuple[int, int, int]
    """Width, height and frames."""
    budgets: tuple[float, ...]
    """In GiB."""
    with_stock_tiles: bool = True

    def __str__(self) -> str:
        return size_label(self.size)


_CASES = {
    wan21.FAMILY: (
        _Case((832, 480, 81), (1.5, 0.75, 0.5)),
        _Case((1280, 720, 81), (3, 1.5, 0.75)),
        _Case((1920, 1088, 81), (3,), with_stock_tiles=False),
    ),
    wan22.FAMILY: (_Case((1280, 704, 121), (3, 2)),),
}
_LONG_CLIPS = (_Case((832, 480, 813), (0.75,)), _Case((1280, 720, 813), (1.5,)))
_ERROR_CASE = _Case((576, 352, 33), ())
_STOCK_TILE, _STOCK_OVERLAP = 256, 64
_RUNS, _ENOUGH_SECONDS = 3, 5


@contextlib.contextmanager
def allocator_capped_at(budget: float | None, device: torch.device) -> Iterator[None]:
    total = torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(min(1.0, (budget or total) / total), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def _plan_columns(job: Job) -> Row:
    grids = " then ".join("{}x{}".format(*section.grid) for section in job.plan.sections)
    return {"predicted GiB": job.plan.peak_bytes / GIB, "tiles": grids, "host GiB": job.plan.host_bytes / GIB}


def _tacit_row(vae: Autoencoder, latent: torch.Tensor, budget: int | None, unlimited: list[torch.Tensor]) -> Row:
    """The run with no budget leaves its frames in `unlimited`."""
    with allocator_capped_at(budget, vae.device):
        job = vae.job(latent, Options(budget=budget))
        frames = job.collect(CPU)
        seconds = median_seconds(lambda: vae.decode(latent, vram_budget=budget), _RUNS, _ENOUGH_SECONDS)
    if budget is None:
        unlimited.append(frames)
    same_bits = {"same bits": torch.equal(frames, unlimited[0])} if budget and unlimited else {}
    return {"seconds": seconds, **peaks(), **_plan_columns(job), **same_bits}


def _stock_row(weights: rivals.Weights, device: torch.device, latent: torch.Tensor, tiled: bool) -> Row:
    vae = rivals.comfyui_vae(weights, device, DTYPE)

    def decode(samples: torch.Tensor) -> torch.Tensor:
        if not tiled:
            return vae.decode(samples)
        return (
            importlib.import_module("nodes")
            .VAEDecodeTiled()
            .decode(vae, {"samples": samples}, _STOCK_TILE, _STOCK_OVERLAP)
        )

    decode(latent[:, :, :2])
    return {"seconds": median_seconds(lambda: decode(latent), _RUNS, _ENOUGH_SECONDS), **peaks()}


def _case_rows(weights: rivals.Weights, device: torch.device, case: _Case, with_comfyui: bool) -> list[Row]:
    vae = tacit_decoder(weights, device)
    latent, rows = seeded_latent(*case.size, vae.description), []
    unlimited: list[torch.Tensor] = []
    for budget in (None, *case.budgets):
        labels = {"decoder": "Tacit", "budget GiB": f"{budget:g}" if budget else "none"}
        rows.append(measured_row(labels, _tacit_row, vae, latent, budget and int(budget * GIB), unlimited))
    del vae
    stock = {"ComfyUI VAE.decode": False, f"ComfyUI tiled, {_STOCK_TILE} px": True} if with_comfyui else {}
    for name, tiled in stock.items():
        if case.with_stock_tiles or not tiled:
            rows.append(measured_row({"decoder": name}, _stock_row, weights, device, latent, tiled))
    return rows


def _long_clip_row(weights: rivals.Weights, device: torch.device, case: _Case) -> Row:
    budget = int(case.budgets[0] * GIB)
    with allocator_capped_at(budget, device):
        job = tacit_decoder(weights, device).job(seeded_latent(*case.size), Options(budget=budget))
        seconds = seconds_of(lambda: collections.deque(job.stream(CPU), maxlen=0))
    return {"seconds": seconds, **peaks(), **_plan_columns(job), "frames per window": job.plan.window}


def _error_rows(weights: rivals.Weights, device: torch.device, with_comfyui: bool) -> list[Row]:
    latent = seeded_latent(*_ERROR_CASE.size, wan22.describe())
    empty_the_gpu()
    reference = rivals.reference_frames(weights, latent.to(device)).cpu()
    decoders = {"Tacit": lambda: tacit_decoder(weights, device).decode(latent)}
    if with_comfyui:
        decoders["ComfyUI VAE.decode"] = lambda: rivals.comfyui_vae(weights, device, DTYPE).decode(latent)
    return [
        measured_row({"decoder": name}, lambda run: error_against(reference, run()).columns(), decode)
        for name, decode in decoders.items()
    ]


@torch.inference_mode()
def run(report: Report, comfyui: Path | None) -> None:
    device, with_comfyui = report.device, comfyui is not None
    if comfyui:
        rivals.import_comfyui(comfyui)
    weights = {wan21.FAMILY: seeded_wan21(), wan22.FAMILY: seeded_wan22()}
    for family, cases in _CASES.items():
        for case in cases:
            report.add(f"{family} {case} within a budget", _case_rows(weights[family], device, case, with_comfyui))
    rows = [
        measured_row(
            {"size": str(case), "budget GiB": case.budgets[0]}, _long_clip_row, weights[wan21.FAMILY], device, case
        )
        for case in _LONG_CLIPS
    ]
    report.add("Wan 2.1 streamed to the host, at ten times the frames", rows)
    if importlib.util.find_spec("diffusers"):
        title = f"Wan 2.2 {_ERROR_CASE}, error against diffusers in fp32"
        report.add(title, _error_rows(weights[wan22.FAMILY], device, with_comfyui))
