"""`tacit bench quick`: one table for a bug report, in under a minute and 6 GiB, with nothing but this pack."""

import platform
from typing import Any

import torch

from ..kernels.runtime.card import card_of
from ..kernels.runtime.launch import launch_counts
from ..vae.autoencoder import Autoencoder, load_vae
from ..vae.budget import GIB
from ..vae.devices import dtype_name
from ..vae.options import Options
from .geforce import arithmetic_shares
from .harness.measure import error_against, measured_or_noted, median_seconds, peaks
from .harness.report import Report, Row, size_label
from .seeded.weights import seeded_latent, seeded_wan21

# Width, height and frames. A card without tensor cores gets the smaller clip.
_SIZE, _SLOW_CARD_SIZE, _ERROR_SIZE = (832, 480, 17), (416, 240, 9), (256, 256, 9)
_BUDGET = 4 * GIB
_RUNS, _ENOUGH_SECONDS = 5, 3
_WAYS = {"auto": {}, "direct": {"algorithm": "direct"}, "torch": {"route": "torch"}}


def _row(vae: Autoencoder, options: dict[str, Any], size: tuple[int, int, int], reference: torch.Tensor) -> Row:
    def decode(latent: torch.Tensor) -> torch.Tensor:
        return vae.decode(latent, vram_budget=_BUDGET, **options)

    latent = seeded_latent(*size)
    error = error_against(reference, decode(seeded_latent(*_ERROR_SIZE)))
    before = launch_counts.copy()
    decode(latent[:, :, :2])
    return {
        "route": vae.job(latent, Options(**options)).route.name,
        **arithmetic_shares(launch_counts - before),
        "seconds": median_seconds(lambda: decode(latent), _RUNS, _ENOUGH_SECONDS),
        "peak GiB": peaks()["peak GiB"],
        "error": error.whole,
        "worst frame": error.worst_frame,
    }


@torch.inference_mode()
def run(report: Report) -> None:
    device, weights = report.device, seeded_wan21()
    card, exact = card_of(device), load_vae(weights, device, torch.float32)
    reference = exact.decode(seeded_latent(*_ERROR_SIZE), vram_budget=_BUDGET, route="torch")
    del exact
    vae, size = load_vae(weights, device), _SIZE if card and card.has_tensor_cores else _SLOW_CARD_SIZE
    labels = {"card": card.name if card else torch.cuda.get_device_name(device), "dtype": dtype_name(vae.dtype)}
    rows = [
        measured_or_noted({**labels, "way": way}, _row, vae, options, size, reference) for way, options in _WAYS.items()
    ]
    report.add(f"Wan 2.1 {size_label(size)} on {platform.system()}, and its error against torch in fp32", rows)
