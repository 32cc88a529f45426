"""Folders of tiny latents, and what a batch leaves."""

import torch

from support.models import latent_of, save_latent


def write_latents(folder, count, frames=1, side=1):
    folder.mkdir()
    return [save_latent(latent_of(frames, side, side, seed=n), folder / f"{n}.latent") for n in range(count)]


def spoil(cut, wide, broken):
    cut.write_bytes(cut.read_bytes()[:-8])
    save_latent(latent_of(1, 1, 1, channels=48), wide)
    save_latent(latent_of(1, 1, 1) * torch.nan, broken)


def contents(folder):
    """Hidden files and folders too."""
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
