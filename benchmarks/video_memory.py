"""Peak RAM of streaming 81 frames to a video file or from one, then ten times as many. For Linux and macOS."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from fractions import Fraction
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from ..files.frame_files import Destination
from ..files.latent_file import save_latent
from ..vae.families import wan_encoder
from .seeded.weights import seeded_latent, seeded_wan21, seeded_weights

_FRAME_COUNTS = (81, 813)  # A Wan clip has 4n+1 frames.
_ALLOWED_GROWTH = 0.10
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024
_GRAPH = {
    "latent": {"class_type": "LoadLatent", "inputs": {"latent": "clip.latent"}},
    "vae": {"class_type": "VAELoader", "inputs": {"vae_name": "vae.safetensors"}},
    "video": {
        "class_type": "TacitDecodeToVideo",
        "inputs": {"samples": ["latent", 0], "vae": ["vae", 0], "fps": 16, "filename_prefix": "clip"},
    },
}


def _decoding(folder: Path, width: int, height: int, frames: int) -> list[str]:
    (folder / "graph.json").write_text(json.dumps(_GRAPH))
    save_latent(seeded_latent(width, height, frames), folder / "clip.latent")
    return ["run", "graph.json"]


def _encoding(folder: Path, width: int, height: int, frames: int) -> list[str]:
    # Frames that repeat would be skipped, so the picture pans.
    picture = F.interpolate(torch.rand(1, 3, 9, 16), (height, width), mode="bilinear").movedim(1, -1)
    chunks = (picture.roll(frame, dims=2) for frame in range(frames))
    Destination(folder / "clip.mp4").write(chunks, (1, frames, height, width, 3), Fraction(16))
    return ["encode", "clip.mp4", "--vae", "vae.safetensors", "-o", "clip.latent"]


def _peak_bytes(folder: Path, words: list[str]) -> int:
    pack = Path(__file__).resolve().parents[1]
    process = subprocess.Popen([sys.executable, pack, *words], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return usage.ru_maxrss * _MAXRSS_BYTES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=(832, 480), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--vae-width", type=int, default=96, help="the real VAE has 96; 8 is quick on a CPU")
    parser.add_argument("--encode", action="store_true", help="measure `tacit encode`, and not a decoding workflow")
    args = parser.parse_args()
    width, height = args.size
    rests = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        encoder = seeded_weights(wan_encoder.describe_21(args.vae_width).weight_shapes) if args.encode else {}
        save_file(seeded_wan21(args.vae_width) | encoder, folder / "vae.safetensors")
        for frames in _FRAME_COUNTS:
            words = (_encoding if args.encode else _decoding)(folder, width, height, frames)
            peak, latent = _peak_bytes(folder, words), (folder / "clip.latent").stat().st_size
            rests.append(peak - latent)
            print(
                f"{width}x{height}x{frames}: peak {peak / 2**20:.0f} MiB, of which the latent is {latent / 2**20:.0f}. "
                f"As an IMAGE the frames would take {frames * width * height * 12 / 2**20:.0f} MiB."
            )
    growth = rests[1] / rests[0] - 1
    print(f"Growth beyond the latent: {growth:+.1%}")
    return int(growth > _ALLOWED_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
