"""`tacit bench encode`: an accelerated VAE's `encode` beside the stock one, from the host to the host."""

import functools
import gc
from pathlib import Path

import torch

from ..comfyui.accelerated_vae import accelerated
from ..comfyui.host import VAE
from ..vae.budget import GIB
from ..vae.options import Options
from .budget import allocator_capped_at
from .harness import rivals
from .harness.measure import measured_or_noted, median_seconds, peaks
from .harness.report import Report, Row, size_label
from .harness.side_by_side import error_rows, speed_of, speed_row
from .seeded.host_families import FAMILIES, WAN_FAMILIES
from .seeded.host_vae import seeded_vae
from .seeded.weights import seeded_pixels

Size = tuple[int, int, int]
"""Width, height and frames."""

SIZES = {
    "Wan 2.1": (832, 480, 81),
    "Wan 2.2": (1280, 704, 49),
    "LTX 2.3": (1216, 704, 121),
    "HunyuanVideo 1.5": (848, 480, 49),
}
_GREY_FRAMES = {"one picture, then grey": slice(1, None), "first and last picture": slice(1, -1)}
_STILL, _BUDGET_CLIP, _LONG_FRAMES, _BUDGET = (1328, 1328, 1), (1280, 720, 81), 813, 3 * GIB // 2
_ERROR_SIZE = (384, 256, 17)


def _speed_row(work: str, vae: VAE, pixels: torch.Tensor) -> Row:
    by_winograd = functools.partial(accelerated(vae, Options(algorithm="winograd")).encode, pixels)
    winograd = measured_or_noted({}, speed_of, by_winograd)
    return {**speed_row(work, vae, "encode", pixels), "winograd s": winograd.get("seconds", winograd.get("note"))}


def speed_rows(name: str, vae: VAE) -> list[Row]:
    size = SIZES[name]
    work, pixels = f"{name} {size_label(size)}", seeded_pixels(*size, drawn_on=vae.device)
    rows = [_speed_row(work, vae, pixels)]
    if name == "Wan 2.1":
        for label, frames in _GREY_FRAMES.items():
            greyed = pixels.clone()
            greyed[frames] = 0.5
            rows.append(_speed_row(f"{work}, {label}", vae, greyed))
        rows.append(_speed_row(f"{name} {size_label(_STILL)}", vae, seeded_pixels(*_STILL)))
    return rows


def _within(vae: VAE, pixels: torch.Tensor, budget: int | None, runs: int, latents: list[torch.Tensor]) -> Row:
    """`latents` holds that of the first row, with which a longer clip starts."""
    encode = functools.partial(accelerated(vae, Options(budget=budget)).encode, pixels)
    with allocator_capped_at(budget, vae.device):
        seconds = median_seconds(lambda: latents.append(encode()), runs)
    first = latents[0]
    return {"seconds": seconds, **peaks(), "same bits": torch.equal(first, latents[-1][:, :, : first.shape[2]])}


def budget_rows(vae: VAE) -> list[Row]:
    width, height, frames = _BUDGET_CLIP
    pixels, latents = seeded_pixels(width, height, _LONG_FRAMES, drawn_on=vae.device), list[torch.Tensor]()
    return [
        measured_or_noted(
            {"size": size_label((width, height, length)), "budget GiB": budget / GIB if budget else "none"},
            _within, vae, pixels[:length], budget, runs, latents,
        )
        for length, runs in ((frames, 3), (_LONG_FRAMES, 1))
        for budget in (None, _BUDGET)
    ]  # fmt: skip


@torch.inference_mode()
def run(report: Report, comfyui: Path) -> None:
    report.add("Host", [{"ComfyUI": rivals.import_comfyui(comfyui)}])
    speeds, errors = list[Row](), list[Row]()
    with rivals.stopping_at_lossy_tiles():
        for name in SIZES:
            vae = seeded_vae((WAN_FAMILIES | FAMILIES)[name], report.device, None, drawn_on=report.device)
            speeds += speed_rows(name, vae)
            if name == "Wan 2.1":
                report.add("Encode Wan 2.1 within a budget, and ten times the frames", budget_rows(vae))
            errors += error_rows(name, vae, {"encode": seeded_pixels(*_ERROR_SIZE)})
            # Dropping a VAE is quicker than having the host copy it off the card.
            del vae
            gc.collect()
    report.add("Encode", speeds)
    report.add(f"Error of encoding {size_label(_ERROR_SIZE)}, against ComfyUI in fp32", errors)
