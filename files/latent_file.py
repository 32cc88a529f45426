"""Reads and writes saved latents."""

import os
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch

from ..atomic import replacing
from ..errors import InputError
from .tensor_file import Shape, TensorFile

_LATENT_KEY, _VERSION_MARKER = "latent_tensor", "latent_format_version_0"
# ComfyUI's first .latent files were stored times Stable Diffusion's scale, and have no marker.
_UNMARKED_SCALE = 0.18215


def load_latent(path: str | os.PathLike[str], check_shape: Callable[[Shape], None] | None = None) -> torch.Tensor:
    """Read a ComfyUI `.latent` as LoadLatent does, or any file that holds just one tensor.

    `check_shape` may refuse it before its values are read.
    """
    file = TensorFile(path)
    keys = [_LATENT_KEY] if _LATENT_KEY in file.shapes else [key for key in file.shapes if key != _VERSION_MARKER]
    if len(keys) != 1:
        listed = f" ({', '.join(keys[:3])}{', ...' * (len(keys) > 3)})" if keys else ""
        raise InputError(
            f"{file.path} is not a latent: it holds {len(keys)} tensors{listed}. "
            f"Use a file from ComfyUI's SaveLatent, or one with a single tensor."
        )
    if check_shape:
        check_shape(file.shapes[keys[0]])
    [latent] = file.read(keys).values()
    if not latent.is_floating_point():
        raise InputError(f"{file.path} is not a latent: it holds {latent.dtype} values, not floating point.")
    if keys == [_LATENT_KEY] and _VERSION_MARKER not in file.shapes and file.path.suffix.lower() == ".latent":
        return latent.float() * (1 / _UNMARKED_SCALE)
    return latent.float()


def save_latent(latent: torch.Tensor, path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a `.latent` that both `load_latent` and ComfyUI's LoadLatent read."""
    tensors = {_LATENT_KEY: latent.detach().cpu().contiguous(), _VERSION_MARKER: torch.empty(0)}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))
