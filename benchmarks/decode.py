"""`tacit bench decode`: Wan 2.1 with seeded weights in bf16, beside whichever rivals are installed."""

import collections
import importlib.metadata
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import torch

from ..kernels.routes import open_route
from ..vae.families import wan21
from .first_decode import first_decode_rows
from .harness import rivals
from .harness.contenders import DTYPE, Contender, available_contenders, tacit_decoder
from .harness.measure import empty_the_gpu, error_columns, measured_row, peaks, seconds_of
from .harness.report import Report, Row, size_label
from .seeded.weights import seeded_latent, seeded_wan21

Size = tuple[int, int, int]
"""Width, height and frames."""

_SIZES = ((832, 480, 81), (1280, 720, 81), (1328, 1328, 1))
_ERROR_FRAMES = 17
_CLIP_RUNS, _STILL_RUNS = 3, 9


def _streamed(weights: rivals.Weights, size: Size, device: torch.device) -> Row:
    decoder, latent = tacit_decoder(weights, device), seeded_latent(*size)
    next(decoder.stream(latent))
    return {"seconds": seconds_of(lambda: collections.deque(decoder.stream(latent), maxlen=0)), **peaks()}


def _error(contender: Contender, latent: torch.Tensor, reference: torch.Tensor) -> Row:
    return error_columns(reference, contender.build(), latent)


def _error_rows(
    contenders: Sequence[Contender], weights: rivals.Weights, size: Size, device: torch.device
) -> list[Row]:
    size = (*size[:2], min(size[2], _ERROR_FRAMES))
    latent = seeded_latent(*size)
    empty_the_gpu()
    try:
        reference = rivals.reference_frames(weights, latent.to(device)).cpu()
    except torch.cuda.OutOfMemoryError:
        return [{"size": size_label(size), "note": "the fp32 reference ran out of memory; try a smaller --size"}]
    return [
        measured_row({"size": size_label(size), "decoder": contender.name}, _error, contender, latent, reference)
        for contender in contenders
        if contender.frames_on == "host"
    ]


def _setup_row(device: torch.device, comfyui: Path | None) -> Row:
    def version(package: str) -> str:
        return importlib.metadata.version(package) if importlib.util.find_spec(package) else "not installed"

    return {
        "route": open_route("auto", device, DTYPE, wan21.describe().layers).name,
        "ComfyUI": rivals.import_comfyui(comfyui) if comfyui else "none given (--comfyui)",
        "diffusers": version("diffusers"),
        "fastvae": version("fastvae"),
    }


@torch.inference_mode()
def run(report: Report, sizes: Sequence[Size] | None, comfyui: Path | None) -> None:
    sizes, device, weights = sizes or _SIZES, report.device, seeded_wan21()
    report.add("Decoders", [_setup_row(device, comfyui)])
    contenders = available_contenders(weights, device, with_comfyui=comfyui is not None)
    for size in sizes:
        latent, runs = seeded_latent(*size), _CLIP_RUNS if size[2] > 1 else _STILL_RUNS
        rows = [measured_row(c.labels, c.speed, latent, device, runs) for c in contenders]
        report.add(f"Decode {size_label(size)}", rows)

    # Three more frames round ten times 4n+1 up to a length that a latent can have.
    clips = [(width, height, n) for width, height, frames in sizes if frames > 1 for n in (frames, 10 * frames + 3)]
    if clips:
        rows = [measured_row({"size": size_label(size)}, _streamed, weights, size, device) for size in clips]
        report.add("Autoencoder.stream to the host, and ten times the frames", rows)
    if importlib.util.find_spec("diffusers"):
        report.add("Error against diffusers in fp32", _error_rows(contenders, weights, sizes[0], device))
    empty_the_gpu()
    report.add("First decode of a process, 832x480x17", first_decode_rows())
