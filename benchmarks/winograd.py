"""`tacit bench winograd`: Wan 2.2 with seeded weights in bf16, by both algorithms and beside its rivals."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ..comfyui.host import VAE
from ..vae.autoencoder import Autoencoder
from ..vae.budget import GIB
from ..vae.checkpoint import Checkpoint
from ..vae.engine.memory import CPU
from ..vae.families import wan22, wan_encoder
from ..vae.network.description import Description
from . import flat_colour
from .budget import allocator_capped_at
from .harness import rivals
from .harness.contenders import (
    ALGORITHMS,
    DTYPE,
    Contender,
    fastvae_if_installed,
    node_contender,
    runs_sm90,
    stock_contender,
    tacit_contender,
    tacit_decoder,
)
from .harness.measure import (
    Decode,
    empty_the_gpu,
    error_columns,
    measured_or_noted,
    noting_failure,
    speed_columns,
    with_winograd_column,
)
from .harness.report import Report, Row, size_label
from .harness.side_by_side import speed_of
from .seeded.weights import seeded_latent, seeded_pixels, seeded_wan22, seeded_weights

# Width, height and frames.
_SIZE, _ERROR_SIZE = (1280, 704, 121), (512, 512, 17)
_BUDGETS_GIB = (6, 3)
_RUNS = 2
# NVIDIA publishes WinoVAE's times for this clip.
_LONG_SIZE, _LONG_BUDGET_GIB = (1280, 720, 189), 12


def _speed_rows(
    weights: rivals.Weights,
    host_vae: Callable[[], VAE],
    decoder: Callable[[], Autoencoder],
    latent: torch.Tensor,
    device: torch.device,
) -> list[Row]:
    def rows(contenders: Sequence[Contender], runs: int) -> list[Row]:
        return [measured_or_noted(contender.labels, contender.speed, latent, device, runs) for contender in contenders]

    others = [stock_contender(host_vae), *fastvae_if_installed(weights, device), node_contender(host_vae, "winograd")]
    on_sm80 = [tacit_contender(decoder, CPU, "sm80", name) for name in ALGORITHMS if runs_sm90(device)]
    on_auto = [tacit_contender(decoder, place, algorithm=name) for name in ALGORITHMS for place in (CPU, device)]
    # From its first decode the shared decoder keeps its weights on the GPU, where they would add to the others' peaks.
    return [*rows(others, _RUNS), *rows(on_sm80, 1), *rows(on_auto, _RUNS)]


def _speed_within(decoder: Autoencoder, latent: torch.Tensor, device: torch.device, budget: int) -> Row:
    """One run, which includes the search for its plan. Earlier rows have packed the weights."""
    decode = functools.partial(decoder.decode, vram_budget=budget, algorithm="winograd")
    with allocator_capped_at(budget, device):
        return speed_columns(lambda: with_winograd_column(decode, latent), runs=1)


def _long_clip_row(description: Description, device: torch.device) -> Row:
    vae = Autoencoder(
        Checkpoint(description, seeded_weights(description.weight_shapes, drawn_on=device)), device, DTYPE
    )
    if description.encodes:
        run = functools.partial(vae.encode, seeded_pixels(*_LONG_SIZE, drawn_on=device)[None])
    else:
        run = functools.partial(vae.decode, seeded_latent(*_LONG_SIZE, description))
    with allocator_capped_at(_LONG_BUDGET_GIB * GIB, device):
        return speed_of(functools.partial(run, vram_budget=_LONG_BUDGET_GIB * GIB, algorithm="winograd"))


def _error_rows(
    contenders: Sequence[Contender],
    weights: rivals.Weights,
    latent: torch.Tensor,
    device: torch.device,
    columns: Callable[[torch.Tensor, Decode, torch.Tensor], Row],
) -> list[Row]:
    empty_the_gpu()
    reference = rivals.reference_frames(weights, latent.to(device)).cpu()
    return [noting_failure({"decoder": c.name}, columns, reference, c.build(), latent) for c in contenders]


def _measure(report: Report, weights: rivals.Weights) -> None:
    device, latent = report.device, seeded_latent(*_SIZE, wan22.describe())
    # The rows share these, so that the weights are loaded and packed no more often than they must be.
    host_vae = functools.cache(lambda: rivals.comfyui_vae(weights, device, DTYPE))
    decoder = functools.cache(lambda: tacit_decoder(weights, device))

    clip = f"{wan22.FAMILY} {size_label(_SIZE)}"
    report.add(f"{clip} by algorithm", _speed_rows(weights, host_vae, decoder, latent, device))
    rows = [
        measured_or_noted({"budget GiB": gib}, _speed_within, decoder(), latent, device, gib * GIB)
        for gib in _BUDGETS_GIB
    ]
    report.add(f"{clip}, winograd on a budget", rows)

    if not importlib.util.find_spec("diffusers"):
        return
    contenders = [stock_contender(host_vae), *(tacit_contender(decoder, CPU, algorithm=name) for name in ALGORITHMS)]
    report.add(
        f"{wan22.FAMILY} {size_label(_ERROR_SIZE)} by algorithm, error against diffusers in fp32",
        _error_rows(contenders, weights, seeded_latent(*_ERROR_SIZE, wan22.describe()), device, error_columns),
    )
    report.add(
        f"{wan22.FAMILY} on a flat {size_label(flat_colour.LATENT_SIZE)} latent, error by position in 8-bit levels",
        _error_rows(contenders, weights, flat_colour.flat_latent(), device, flat_colour.grid_columns),
    )


@torch.inference_mode()
def run(report: Report, comfyui: Path) -> None:
    report.add("Host", [{"ComfyUI": rivals.import_comfyui(comfyui)}])
    with rivals.stopping_at_lossy_tiles():
        _measure(report, seeded_wan22())
    both = wan22.describe(), wan_encoder.describe_22()
    rows = [measured_or_noted({"way": own.direction.verb}, _long_clip_row, own, report.device) for own in both]
    report.add(f"{wan22.FAMILY} {size_label(_LONG_SIZE)} by winograd, within {_LONG_BUDGET_GIB} GiB", rows)
    empty_the_gpu()
