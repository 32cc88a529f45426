"""Trains the demo's VAE, and writes it with the demo clip's latent and a contact sheet.

It needs diffusers, and a GPU for more than a few steps.

Half of the training crops come from the demo clip itself, and some steps take all of it. So its PSNR says how well the
VAE has learnt that clip, and not how it would do on other video.
"""

import argparse
import random
import time
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save_file

from ...files.latent_file import save_latent
from ..files import LATENT_FILE, VAE_FILE
from . import scenes
from .network import checkpoint, untrained_vae
from .step import signed
from .trainer import Trainer, psnr


def _save_contact_sheet(clip: torch.Tensor, reconstruction: torch.Tensor, path: Path) -> None:
    """Four frames of the original, above the same frames of the reconstruction."""
    frames = torch.linspace(0, len(clip) - 1, 4).long().tolist()
    sheet = torch.cat([torch.cat([row[frame] for frame in frames], 1) for row in (clip, reconstruction)])
    Image.fromarray(((sheet + 1) * 127.5).round().byte().cpu().numpy()).save(path)


@torch.no_grad()
def _write_files(vae: Any, demo: torch.Tensor, folder: Path) -> None:
    save_file(checkpoint(vae), folder / VAE_FILE.name)
    # From here on it is diffusers' own code, on weights and a latent that are rounded as they are in the files.
    for weight in vae.parameters():
        weight.copy_(weight.half())
    clip = signed(demo)
    latent = vae.encode(clip.movedim(-1, 0)[None].contiguous()).latent_dist.mode().half()
    save_latent(latent, folder / LATENT_FILE.name)
    reconstruction = vae.decode(latent.float()).sample[0].movedim(0, -1)
    _save_contact_sheet(clip, reconstruction, folder / "contact_sheet.png")
    by_frame = " ".join(f"{psnr(*pair):.1f}" for pair in zip(clip, reconstruction, strict=True))
    print(f"PSNR {psnr(clip, reconstruction):.2f} dB. By frame: {by_frame}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=110, help="time spent training, after setting up")
    parser.add_argument("--output", type=Path, required=True, help="folder for the three files")
    parser.add_argument("--scenes", type=int, default=64, help="random scenes to train on beside the demo's")
    parser.add_argument("--eager", action="store_true", help="do not capture CUDA graphs")
    arguments = parser.parse_args()
    if not (arguments.seconds > 0 and arguments.scenes > 0):
        parser.error("--seconds and --scenes must be more than 0")
    arguments.output.mkdir(parents=True, exist_ok=True)

    start = time.monotonic()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    chance = random.Random(0)
    vae = untrained_vae().to(device)
    demo = scenes.demo_clip(device)
    trainer = Trainer(vae, demo, [scenes.random_clip(chance, device) for _ in range(arguments.scenes)], chance)

    torch.set_float32_matmul_precision("high")
    # cuDNN's first guess is often slow with so few channels. Trying more than a few would delay the start.
    torch.backends.cudnn.benchmark = True
    if device.type == "cuda":
        torch.backends.cudnn.benchmark_limit = 4
        if not arguments.eager:
            trainer.capture_graphs()
    print(f"Set up on {device} in {time.monotonic() - start:.0f} s", flush=True)
    trainer.train(arguments.seconds)
    torch.backends.cudnn.benchmark = False
    _write_files(vae, demo, arguments.output)


if __name__ == "__main__":
    main()
