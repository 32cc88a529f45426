"""Reads and writes saved latents."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from ..atomic import replacing
from ..errors import InputError
from . import musubi_cache
from .tensor_file import Shape, TensorFile

_LATENT_KEY, _VERSION_MARKER = "latent_tensor", "latent_format_version_0"
# ComfyUI's first .latent files were stored times Stable Diffusion's scale, and have no marker.
_UNMARKED_SCALE = 0.18215


class SavedLatent(NamedTuple):
    values: torch.Tensor
    is_normalised: bool
    """Whether the file shows that it is. Most do not show either way."""
    graph_tags: dict[str, str]
    """The graph that made it, if SaveLatent put that in."""


def read_latent(path: str | os.PathLike[str], check_shape: Callable[[Shape], None] | None = None) -> SavedLatent:
    """A ComfyUI `.latent` as LoadLatent reads it, musubi-tuner's cache, or any file that holds just one tensor.

    `check_shape` may refuse it before its values are read.
    """
    file = TensorFile(path)
    if key := musubi_cache.latent_key(file):
        if check_shape:
            check_shape((1, *file.shapes[key]))
        return SavedLatent(_floats(file, key)[None], True, {})
    tags = {name: file.metadata[name] for name in ("prompt", "workflow") if file.metadata.get(name)}
    return SavedLatent(_plain_latent(file, check_shape), False, tags)


def load_latent(path: str | os.PathLike[str], check_shape: Callable[[Shape], None] | None = None) -> torch.Tensor:
    """As ComfyUI's nodes hold it."""
    saved = read_latent(path, check_shape)
    if saved.is_normalised:
        raise InputError(f"{path} is musubi-tuner's cache, whose values are normalised. Open it with `tacit decode`.")
    return saved.values


def _floats(file: TensorFile, key: str) -> torch.Tensor:
    latent = file.read([key])[key]
    if not latent.is_floating_point():
        raise InputError(f"{file.path} is not a latent: it holds {latent.dtype} values, not floating point.")
    return latent.float()


def _plain_latent(file: TensorFile, check_shape: Callable[[Shape], None] | None) -> torch.Tensor:
    keys = [_LATENT_KEY] if _LATENT_KEY in file.shapes else [key for key in file.shapes if key != _VERSION_MARKER]
    if len(keys) != 1:
        listed = f" ({', '.join(key[:100] for key in keys[:3])}{', ...' * (len(keys) > 3)})" if keys else ""
        raise InputError(
            f"{file.path} is not a latent: it holds {len(keys)} tensors{listed}. "
            f"Use a file from ComfyUI's SaveLatent, or one with a single tensor."
        )
    if check_shape:
        check_shape(file.shapes[keys[0]])
    latent = _floats(file, keys[0])
    if keys == [_LATENT_KEY] and _VERSION_MARKER not in file.shapes and file.path.suffix.lower() == ".latent":
        return latent * (1 / _UNMARKED_SCALE)
    return latent


def save_latent(latent: torch.Tensor, path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a `.latent` that both `load_latent` and ComfyUI's LoadLatent read."""
    tensors = {_LATENT_KEY: latent.detach().cpu().contiguous(), _VERSION_MARKER: torch.empty(0)}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))
