"""Finds a decoder and an encoder among the weights of a VAE or a full checkpoint, in a file or a state dict."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..errors import InputError, UnknownVAEError
from ..files.state_dict import StateDict
from ..files.tensor_file import TensorFile
from .families.recogniser import Config
from .families.recognition import SUPPORTED, Recognised, recognise, transformer_decoder_in
from .network.description import Description
from .network.direction import DECODE, ENCODE, Direction
from .zero_gaps import zero_gap_in

_LORA_KEY = re.compile(r"lora_(up|down|A|B)\b|\.lora\.(up|down)\b|\.(lokr|hada)_w\d")
_ENCODER_START = re.compile(r"\bencoder\.(conv1|conv_in)\.")
PLAIN_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

Source = str | os.PathLike[str] | Mapping[str, Any]
_Tensors = TensorFile | StateDict


class Checkpoint(NamedTuple):
    """One direction of a VAE."""

    description: Description
    weights: dict[str, torch.Tensor]
    """On the host, under the description's names."""
    config: Config = None
    """What the weights do not show of the VAE's structure."""

    @classmethod
    def of(cls, recognised: Recognised, stored: Mapping[str, torch.Tensor], config: Config) -> "Checkpoint":
        """`stored` has the file's own keys and shapes."""
        description, keys = recognised
        weights = {name: stored[key].reshape(description.weight_shapes[name]) for name, key in keys.items()}
        return cls(description, weights, config)

    @property
    def metadata(self) -> dict[str, str]:
        """With it, reading makes this checkpoint again from its weights."""
        return {} if self.config is None else {"config": json.dumps({"vae": self.config})}


def _opened(source: Source, metadata: Mapping[str, str] | None) -> _Tensors:
    if not isinstance(metadata, Mapping | None) or not isinstance((metadata or {}).get("config", ""), str):
        raise InputError("metadata must map names to text, as the metadata of a safetensors file does.")
    if isinstance(source, Mapping):
        return StateDict(source, metadata or {})
    if not isinstance(source, str | os.PathLike):
        hint = next((f" Pass its {getter}()." for getter in ("state_dict", "get_sd") if hasattr(source, getter)), "")
        raise InputError(f"A VAE is loaded from a path or a state dict, not from a {type(source).__name__}.{hint}")
    file = TensorFile(source)
    file.metadata.update(metadata or {})
    return file


def _mentions(tensors: _Tensors, direction: Direction) -> bool:
    return any(direction.network in key for key in tensors.shapes)


def _what_instead(tensors: _Tensors, direction: Direction) -> str | None:
    if any(_LORA_KEY.search(key) for key in tensors.shapes):
        return "is a LoRA, not a VAE"
    if "latent_tensor" in tensors.shapes:
        return "is a latent, not a VAE"
    if direction is DECODE and not _mentions(tensors, DECODE):
        return "holds no VAE decoder; it may be a diffusion model or a text encoder"
    if not _mentions(tensors, direction):
        return "holds a decoder but no encoder" if _mentions(tensors, DECODE) else "holds no VAE encoder"
    return None


def _config_of(tensors: _Tensors) -> dict[str, Any] | None:
    """Other tools use the same metadata key for their own ends."""
    text = tensors.metadata.get("config", "")
    try:
        config = json.loads(text)["vae"]
    except (ValueError, RecursionError):
        if '"vae"' in text:
            raise InputError(f"The configuration in the metadata of {tensors} is damaged. Download it again.") from None
        return None
    except (LookupError, TypeError):
        return None
    return config if isinstance(config, dict) else None


def read_checkpoint(
    source: Source, metadata: Mapping[str, str] | None = None, direction: Direction = DECODE
) -> Checkpoint:
    return _read(_opened(source, metadata), direction)


def read_both_directions(source: Source, metadata: Mapping[str, str] | None) -> tuple[Checkpoint, Checkpoint | str]:
    """The decoder, and the encoder or why it cannot be used. Weights with no decoder for Tacit give the reverse."""
    tensors = _opened(source, metadata)
    if _mentions(tensors, ENCODE) and (reason := transformer_decoder_in(tensors.shapes)):
        return _read(tensors, ENCODE), f"Cannot decode with {tensors}: {reason}."
    try:
        decoder = _read(tensors, DECODE)
    except UnknownVAEError:
        if _mentions(tensors, DECODE) or not any(_ENCODER_START.search(key) for key in tensors.shapes):
            raise
        return _read(tensors, ENCODE), "This VAE has only an encoder. Load a whole VAE to decode."
    try:
        return decoder, _read(tensors, ENCODE)
    except InputError as refusal:
        return decoder, str(refusal)


def _read(tensors: _Tensors, direction: Direction) -> Checkpoint:
    config, subject = _config_of(tensors), "The state dict" if isinstance(tensors, StateDict) else tensors
    try:
        recognised = recognise(tensors.shapes, config, direction)
    except UnknownVAEError as reason:
        if instead := _what_instead(tensors, direction):
            fix = "Give the whole VAE's torch tensors" if isinstance(tensors, StateDict) else "Use a whole VAE file"
            raise UnknownVAEError(
                f"{subject} {instead}. {fix}: Tacit {direction.verb}s {SUPPORTED[direction]}."
            ) from None
        advice = " Check that it is the right file."
        if direction is DECODE and transformer_decoder_in(tensors.shapes):
            advice = ""
        elif isinstance(tensors, StateDict):
            advice = " Check that it is whole. For LTX, use the original file's weights, and pass that file's metadata."
        raise UnknownVAEError(f"Cannot {direction.verb} with {tensors}: {reason}.{advice}") from None

    stored = tensors.read(recognised.stored_keys.values())
    for key, weight in stored.items():
        if weight.dtype not in PLAIN_DTYPES:
            raise InputError(f"{subject} is quantised: {key} is {weight.dtype}. Use its fp32, bf16 or fp16 version.")
    if gap := zero_gap_in(stored):
        raise InputError(f"{subject} {gap}")
    return Checkpoint.of(recognised, stored, config)
