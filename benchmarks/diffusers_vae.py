"""`tacit bench diffusers`: diffusers' own Wan VAE, before and after `accelerate`."""

import importlib.util
from typing import Any

import torch

from ..adapters.diffusers_vae.accelerate import accelerate
from ..errors import InputError
from ..kernels.runtime.launch import launch_counts
from ..vae.devices import dtype_name
from .harness.measure import conv_launches, error_against, median_seconds
from .harness.report import Report, Row, size_label
from .harness.rivals import as_frames
from .seeded.weights import seeded_latent, seeded_weights

_RUNS, _ENOUGH_SECONDS = 5, 3


def _seeded_vae(width: int, device: torch.device) -> Any:
    from diffusers import AutoencoderKLWan

    with torch.device("meta"):
        vae: Any = AutoencoderKLWan(base_dim=width)
    shapes = {key: tuple(weight.shape) for key, weight in vae.state_dict().items()}
    vae.load_state_dict(seeded_weights(shapes, drawn_on=device), assign=True)
    return vae.eval()


def _measured(vae: Any, latent: torch.Tensor) -> tuple[float, torch.Tensor, str]:
    """The seconds, the frames, and the kernels that ran."""
    before = launch_counts.copy()
    frames = as_frames(vae.decode(latent).sample)
    kernels = conv_launches(launch_counts - before, counted=False)
    return median_seconds(lambda: vae.decode(latent), _RUNS, _ENOUGH_SECONDS), frames, kernels


@torch.no_grad()
def run(report: Report, size: tuple[int, int, int] = (832, 480, 81), vae_width: int = 96) -> None:
    if importlib.util.find_spec("diffusers") is None:
        raise InputError("This suite compares with diffusers, which is not installed. Run `pip install diffusers`.")
    vae, reference = _seeded_vae(vae_width, report.device), None
    rows: list[Row] = []
    # Wan's pipelines usually load the VAE in fp32.
    for stored, computed in ((torch.float32, [None, torch.bfloat16]), (torch.bfloat16, [None])):
        torch.nn.Module.to(vae, report.device, stored)
        latent = seeded_latent(*size).bfloat16().to(report.device, stored)
        stock_seconds, stock_frames, _ = _measured(vae, latent)
        reference = stock_frames if reference is None else reference
        for dtype in computed:
            seconds, frames, kernels = _measured(accelerate(vae, dtype=dtype), latent)
            del vae.decode, vae.encode
            rows.append(
                {
                    "VAE": dtype_name(stored),
                    "accelerate's dtype": dtype_name(dtype) if dtype else "default",
                    "diffusers s": stock_seconds,
                    "accelerated s": seconds,
                    "times faster": stock_seconds / seconds,
                    "diffusers' error": error_against(reference, stock_frames).whole,
                    "accelerated error": error_against(reference, frames).whole,
                    "kernels": kernels,
                }
            )
    report.add(f"diffusers' AutoencoderKLWan decoding {size_label(size)}, with errors against its own fp32", rows)
