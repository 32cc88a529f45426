"""Reads a decoder from a VAE file or a full checkpoint."""

import json
import os
import re
from typing import Any

import torch

from ..errors import InputError, UnknownVAEError
from ..files.tensor_file import TensorFile
from .devices import choose_device, choose_dtype
from .engine.model import Model
from .families.recognition import SUPPORTED, recognise

_LORA_KEY = re.compile(r"lora_(up|down|A|B)\b|\.lora\.(up|down)\b|\.(lokr|hada)_w\d")
PLAIN_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def _what_instead(file: TensorFile) -> str | None:
    if any(_LORA_KEY.search(key) for key in file.shapes):
        return "is a LoRA, not a VAE"
    if "latent_tensor" in file.shapes:
        return "is a latent, not a VAE"
    if not any("decoder" in key for key in file.shapes):
        return "holds no VAE decoder; it may be a diffusion model or a text encoder"
    return None


def _config_of(file: TensorFile) -> dict[str, Any] | None:
    """Other tools use the same metadata key for their own ends."""
    text = file.metadata.get("config", "")
    try:
        config = json.loads(text)["vae"]
    except (ValueError, RecursionError):
        if '"vae"' in text:
            raise InputError(
                f"The configuration in the metadata of {file.path} is damaged. Download it again."
            ) from None
        return None
    except (LookupError, TypeError):
        return None
    return config if isinstance(config, dict) else None


def load_model(
    path: str | os.PathLike[str], device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> Model:
    device = choose_device(device)
    dtype = choose_dtype(dtype, device)
    file = TensorFile(path)
    try:
        description, stored_keys = recognise(file.shapes, _config_of(file))
    except UnknownVAEError as reason:
        if instead := _what_instead(file):
            raise UnknownVAEError(f"{file.path} {instead}. Use a VAE file: Tacit decodes {SUPPORTED}.") from None
        raise UnknownVAEError(f"Cannot decode with {file.path}: {reason}. Check that it is the right file.") from None

    stored = file.read(stored_keys.values())
    for key, weight in stored.items():
        if weight.dtype not in PLAIN_DTYPES:
            raise InputError(f"{file.path} is quantised: {key} is {weight.dtype}. Use its fp32, bf16 or fp16 version.")
    return Model(description, {name: stored[key] for name, key in stored_keys.items()}, device, dtype)
