"""An accelerated VAE beside the stock one, in either direction, from the host to the host."""

import functools
from collections.abc import Callable

import torch

from ...comfyui.accelerated_vae import accelerated
from ...comfyui.host import VAE
from ...kernels.runtime.launch import launch_counts
from ...vae.devices import dtype_name
from ...vae.options import Options
from .measure import conv_launches, error_against, measured_or_noted, median_seconds, peaks, widen_to_fp32
from .report import Row

_RUNS, _ENOUGH_SECONDS = 5, 1.5


def speed_of(run: Callable[[], object]) -> Row:
    run()
    before = launch_counts.copy()
    seconds = median_seconds(run, _RUNS, _ENOUGH_SECONDS)
    return {"seconds": seconds, **peaks(), "convolutions": conv_launches(launch_counts - before, counted=False)}


def compared(labels: Row, stock_run: Callable[[], object], tacit_run: Callable[[], object]) -> Row:
    stock, tacit = (measured_or_noted({}, speed_of, run) for run in (stock_run, tacit_run))
    if notes := [row["note"] for row in (stock, tacit) if "note" in row]:
        return {**labels, "note": notes[0]}
    return {
        **labels,
        "stock s": stock["seconds"],
        "Tacit s": tacit["seconds"],
        "speed-up": stock["seconds"] / tacit["seconds"],
        "stock GiB": stock["peak GiB"],
        "Tacit GiB": tacit["peak GiB"],
        "Tacit's convolutions": tacit["convolutions"],
    }


def speed_row(work: str, vae: VAE, verb: str, given: torch.Tensor) -> Row:
    runs = (functools.partial(getattr(own, verb), given) for own in (vae, accelerated(vae, Options())))
    return compared({"work": work, "dtype": dtype_name(vae.vae_dtype)}, *runs)


def error_rows(name: str, vae: VAE, inputs: dict[str, torch.Tensor]) -> list[Row]:
    """For each verb and its input. This is the last use of `vae`."""

    def frames_of(own: VAE, verb: str) -> torch.Tensor:
        result = getattr(own, verb)(inputs[verb])
        result = result.movedim(1, -1) if verb == "encode" else result
        return result if result.ndim == 5 else result[None]

    both, dtype = {"stock": vae, "Tacit": accelerated(vae, Options())}, dtype_name(vae.vae_dtype)
    results = {verb: {label: frames_of(own, verb) for label, own in both.items()} for verb in inputs}
    rows: list[Row] = []
    with widen_to_fp32(vae):
        for verb, own_results in results.items():
            reference, row = frames_of(vae, verb), dict[str, object](VAE=name, way=verb, dtype=dtype)
            for label, frames in own_results.items():
                error = error_against(reference, frames)
                row |= {label: error.whole, f"{label}, worst frame": error.worst_frame}
            rows.append(row)
    return rows
