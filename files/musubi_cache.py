"""The latent cache of the trainer musubi-tuner: one normalised (C, T, h, w) latent in each file."""

import os
import re
from pathlib import Path

import safetensors.torch
import torch

from ..atomic import replacing
from ..errors import InputError
from .tensor_file import TensorFile

SIDE_STEP = 16
"""Wan's transformer takes the latent in squares of 2x2."""

_ARCHITECTURE, _VERSION = "wan", "1.0.1"
# Those that use Wan's VAE. HunyuanVideo's latents have as many channels, and would decode to noise.
_READABLE = ("wan", "qwen_image")
_KEY = re.compile(r"latents_(\d+)x(\d+)x(\d+)_\w+")
_NAME = re.compile(rf"(?P<clip>.*?)(_00000-\d{{3,}})?_\d{{4,}}x\d{{4,}}_{_ARCHITECTURE}\.safetensors", re.DOTALL)


def latent_key(file: TensorFile) -> str | None:
    """None for any other kind of file. Latents that only condition the clip have other keys."""
    for key, shape in file.shapes.items():
        if (match := _KEY.fullmatch(key)) and tuple(map(str, shape[1:])) == match.groups():
            if not (architecture := file.metadata.get("architecture", _ARCHITECTURE)).startswith(_READABLE):
                raise InputError(
                    f"{file.path} is musubi-tuner's cache for {architecture[:40]!r}, and Tacit reads only those for "
                    "Wan and Qwen-Image. Decode it with musubi-tuner."
                )
            return key
    return None


def holds_text(path: Path) -> bool:
    """The text encoder's cache lies in the same folder."""
    return path.name.endswith("_te.safetensors")


def cached_clips(folder: Path) -> dict[str, Path]:
    """By the name of the clip."""
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    return {match["clip"]: folder / match[0] for match in map(_NAME.fullmatch, names) if match}


def save_cache(latent: torch.Tensor, folder: Path, clip: str, width: int, height: int, frames: int | None) -> Path:
    """`frames` is None for a picture. The trainer reads the clip's size from the file's name."""
    span = "" if frames is None else f"_00000-{frames:03}"
    path = folder / f"{clip}{span}_{width:04}x{height:04}_{_ARCHITECTURE}.safetensors"
    key = f"latents_{'x'.join(map(str, latent.shape[1:]))}_{str(latent.dtype).removeprefix('torch.')}"
    metadata = {"architecture": _ARCHITECTURE, "width": str(width), "height": str(height), "format_version": _VERSION}
    metadata |= {} if frames is None else {"frame_count": str(frames)}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save({key: latent.contiguous()}, metadata))
    return path
