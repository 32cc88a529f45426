"""`tacit bench writing`: the whole of `tacit decode`, against plain loops that only write frames which are there."""

import contextlib
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import av
import torch
from PIL import Image
from safetensors.torch import save_file

from ..errors import TacitError
from ..files.latent_file import save_latent
from ..files.writing.formats import CODECS
from ..vae.autoencoder import load_vae
from .harness.report import Report, Row, size_label
from .seeded.weights import seeded_latent, seeded_wan21

Command = Callable[[Sequence[str]], int]

_COMFYUI_PNG_LEVEL, _FPS, _RUNS = 4, 16, 3


def _pillow_loop(frames: torch.Tensor, folder: Path) -> None:
    folder.mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray((frame * 255).byte().numpy()).save(folder / f"{index}.png", compress_level=_COMFYUI_PNG_LEVEL)


def _pyav_loop(frames: torch.Tensor, path: Path) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=_FPS, options={"crf": str(CODECS["h264"].default_crf)})
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width, stream.pix_fmt = frames.shape[1], frames.shape[2], "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray((frame * 255).byte().numpy(), format="rgb24")))
        container.mux(stream.encode())


def _seconds(work: Callable[..., object], *args: object) -> float:
    started = time.perf_counter()
    work(*args)
    return time.perf_counter() - started


def _mebibytes(path: Path) -> float:
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path])) / 2**20


def _tacit_decode(tacit: Command, words: Sequence[str]) -> tuple[float, float]:
    """The seconds of the whole command, and of those after it has loaded the VAE and checked the latent."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()):
        seconds = _seconds(tacit, ["decode", "--json", *words])
    summary = json.loads(printed.getvalue())
    if summary["error"]:
        raise TacitError(summary["error"])
    return seconds, summary["items"][0]["seconds"]


def run(report: Report, tacit: Command, size: tuple[int, int, int] = (1280, 720, 81), vae_width: int = 96) -> None:
    weights, latent = seeded_wan21(vae_width), seeded_latent(*size)
    # This also compiles and tests the kernels, which a process does only once.
    [frames] = load_vae(weights, report.device).decode(latent)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_file(weights, vae := folder / "vae.safetensors")
        save_latent(latent, clip := folder / "clip.latent")
        words = [str(clip), "--vae", str(vae), "--device", str(report.device), "-o"]
        for output, suffix, loop, loop_runs in (("PNGs", "", _pillow_loop, 1), ("MP4", ".mp4", _pyav_loop, _RUNS)):
            theirs = folder / f"loop{suffix}"
            plain = statistics.median(_seconds(loop, frames, theirs) for _ in range(loop_runs))
            outputs = [folder / f"tacit{number}{suffix}" for number in range(_RUNS)]
            runs = [_tacit_decode(tacit, [*words, str(path)]) for path in outputs]
            whole, after_loading = map(statistics.median, zip(*runs, strict=True))
            rows.append(
                {
                    "output": output,
                    "plain loop s": plain,
                    "tacit decode s": whole,
                    "of which decoding and writing": after_loading,
                    "times faster": plain / whole,
                    "plain loop MiB": _mebibytes(theirs),
                    "size ratio": _mebibytes(outputs[0]) / _mebibytes(theirs),
                }
            )
    report.add(f"Wan 2.1 {size_label(size)} to files, in a process that has imported torch and its kernels", rows)
