"""`tacit bench popular`: the image VAEs, SeedVR2 and MiniMax H3, accelerated and stock, in the host's dtype."""

import functools
import gc
from pathlib import Path

import torch

from ..comfyui.accelerated_vae import accelerated
from ..comfyui.host import VAE
from ..vae.autoencoder import load_vae
from ..vae.budget import GIB
from ..vae.options import Options
from .budget import allocator_capped_at
from .harness import rivals
from .harness.measure import empty_the_gpu, measured_or_noted, peaks, seconds_of
from .harness.report import Report, Row, size_label
from .harness.side_by_side import compared, error_rows, speed_of, speed_row
from .seeded.host_families import GROUP_NORM_FAMILIES, WAN_FAMILIES
from .seeded.host_vae import seeded_vae
from .seeded.weights import seeded_pixels, seeded_weights

Size = tuple[int, int, int]
"""Width, height and frames."""

SIZES = {
    "Flux 1": (1024, 1024, 1),
    "Flux 2": (1024, 1024, 1),
    "SDXL": (1024, 1024, 1),
    "Qwen-Image": (1328, 1328, 1),
    "SeedVR2": (1920, 1088, 21),
    "MiniMax H3": (1344, 768, 39),
}
_FAMILIES = GROUP_NORM_FAMILIES | {"Qwen-Image": WAN_FAMILIES["Wan 2.1"]}
_BUDGETS = {"Flux 1": ((4096, 4096, 1), 4 * GIB), "SeedVR2": (SIZES["SeedVR2"], 10 * GIB)}
_BATCHES = {64: (512, 512, 1), 16: (1024, 1024, 1)}
_QWEN_21_SIZE, _ERROR_SIDES = (2048, 2048, 1), (384, 256)


def latent_of(vae: VAE, size: Size, batch: int = 1) -> torch.Tensor:
    (width, height, frames), scale = size, vae.spacial_compression_decode()
    time = [vae.downscale_ratio[0](frames)] if vae.latent_dim == 3 else []
    shape = (batch, vae.latent_channels, *time, height // scale, width // scale)
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _within(vae: VAE, latent: torch.Tensor, budget: int | None, frames: list[torch.Tensor]) -> Row:
    """`frames` holds those of the run with no budget."""
    with allocator_capped_at(budget, vae.device):
        seconds = seconds_of(lambda: frames.append(accelerated(vae, Options(budget=budget)).decode(latent)))
    return {"seconds": seconds, **peaks(), "same bits": torch.equal(frames[0], frames[-1])}


def budget_rows(name: str, vae: VAE) -> list[Row]:
    (size, budget), frames = _BUDGETS[name], list[torch.Tensor]()
    labels = ({"work": f"{name} {size_label(size)}", "budget GiB": text} for text in ("none", budget // GIB))
    return [
        measured_or_noted(own_labels, _within, vae, latent_of(vae, size), own, frames)
        for own_labels, own in zip(labels, (None, budget), strict=True)
    ]


def batch_rows(name: str, vae: VAE) -> list[Row]:
    decode = accelerated(vae, Options()).decode
    return [
        measured_or_noted(
            {"VAE": name, "stills": f"{batch} of {size_label(size)}"},
            speed_of,
            functools.partial(decode, latent_of(vae, size, batch)),
        )
        for batch, size in _BATCHES.items()
    ]


def qwen_21_rows(device: torch.device) -> list[Row]:
    """ComfyUI 0.30 lacks it, so the rival is diffusers. Both keep their weights on the card."""
    work = f"Qwen-Image 2.1 {size_label(_QWEN_21_SIZE)}"
    try:
        from diffusers import AutoencoderKLQwenImage21
    except ImportError:
        return [{"work": work, "note": "needs diffusers 0.41 or newer"}]
    with torch.device("meta"):
        theirs = AutoencoderKLQwenImage21()
    weights = seeded_weights({key: value.shape for key, value in theirs.state_dict().items()}, drawn_on=device)
    theirs.load_state_dict({key: value.to(device) for key, value in weights.items()}, assign=True)
    ours, (width, height, _) = load_vae(weights, device, torch.bfloat16), _QWEN_21_SIZE
    latent, pixels = torch.randn(1, 64, 1, height // 16, width // 16), torch.rand(1, 1, height, width, 4)

    def decode() -> torch.Tensor:
        return rivals.as_frames(theirs.decode(latent.to(device, torch.bfloat16)).sample).cpu()

    def encode() -> torch.Tensor:
        video = (2 * pixels.to(device).movedim(-1, 1) - 1).bfloat16()
        return theirs.encode(video).latent_dist.mode().float().cpu()

    return [
        compared({"work": f"{work}, decode", "dtype": "bf16"}, decode, lambda: ours.decode(latent)),
        compared({"work": f"{work}, encode", "dtype": "bf16"}, encode, lambda: ours.encode(pixels)),
    ]


@torch.inference_mode()
def run(report: Report, comfyui: Path) -> None:
    report.add("Host", [{"ComfyUI": rivals.import_comfyui(comfyui)}])
    speeds, budgets, batches, errors = (list[Row]() for _ in range(4))
    with rivals.stopping_at_lossy_tiles():
        for name, size in SIZES.items():
            vae = seeded_vae(_FAMILIES[name], report.device, None, drawn_on=report.device)
            for verb, given in (("decode", latent_of(vae, size)), ("encode", seeded_pixels(*size, vae.device))):
                speeds.append(speed_row(f"{name} {size_label(size)}, {verb}", vae, verb, given))
            budgets += budget_rows(name, vae) if name in _BUDGETS else []
            batches += batch_rows(name, vae) if name in ("Flux 1", "Qwen-Image") else []
            small = (*_ERROR_SIDES, min(size[2], 5))
            inputs = {"encode": seeded_pixels(*small)}
            if name != "MiniMax H3":
                inputs["decode"] = latent_of(vae, small)
            errors += error_rows(name, vae, inputs)
            # Dropping a VAE is quicker than having the host copy it off the card.
            del vae
            gc.collect()
    empty_the_gpu()
    report.add("Speed", speeds)
    report.add("Speed beside diffusers", qwen_21_rows(report.device))
    report.add("Decode within a budget, one run each", budgets)
    report.add("Decode a batch of stills", batches)
    report.add("Error at {}x{}, against ComfyUI in fp32".format(*_ERROR_SIDES), errors)
