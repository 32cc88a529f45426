"""Recognising a decoder or an encoder from the names and shapes of its weights."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...errors import UnknownVAEError
from ..network.description import Description
from ..network.direction import DECODE, ENCODE, Direction
from ..network.recipes import Shape
from . import (
    autoencoder_kl,
    hunyuan15,
    hunyuan15_encoder,
    ltx,
    ltx_encoder,
    minimax_h3,
    qwen21,
    seedvr2,
    wan21,
    wan22,
    wan_encoder,
)

# Where several resemble a file, the last is named.
_FAMILIES = {
    DECODE: [family.DECODER for family in (wan21, wan22, qwen21, ltx, hunyuan15, autoencoder_kl, seedvr2)],
    ENCODE: [
        family.ENCODER
        for family in (wan_encoder, qwen21, ltx_encoder, hunyuan15_encoder, autoencoder_kl, seedvr2, minimax_h3)
    ],
}
_BOTH_WAYS = "Wan 2.1, Wan 2.2, Qwen-Image, LTX, HunyuanVideo 1.5, Flux, SDXL, SD 1.5"
SUPPORTED = {DECODE: f"{_BOTH_WAYS} and SeedVR2", ENCODE: f"{_BOTH_WAYS}, SeedVR2 and MiniMax H3"}

_TRANSFORMER_DECODERS = {
    "decoder.conv_in_x_t.weight": "it is LTX 2.5's file with the diffusion decoder. Tacit encodes with it, and decodes "
    "with the other file, which has -conv- in its name",
    "decoder.transformer_blocks.0.scale1": "MiniMax H3's decoder is a transformer. Tacit runs only its encoder",
}

VAES_BY_LATENT_CHANNELS = {
    4: "Stable Diffusion 1.5 or SDXL",
    12: "Mochi",
    16: "Wan 2.1, Qwen-Image, Flux 1 or SeedVR2",
    24: "MiniMax H3",
    32: "HunyuanVideo 1.5",
    48: "Wan 2.2",
    64: "Qwen-Image 2.1",
    128: "LTX or Flux 2",
}


class Recognised(NamedTuple):
    description: Description
    stored_keys: dict[str, str]
    """For each weight that the description names, its key in the checkpoint."""


def _prefixes(keys: Iterable[str], network: str) -> list[str]:
    """Where a VAE may sit: at the top, or under a name such as `vae.` in a full checkpoint."""
    return sorted({"", *(key[: key.index(f".{network}.") + 1] for key in keys if f".{network}." in key)})


def transformer_decoder_in(keys: Iterable[str]) -> str | None:
    """For a VAE whose decoder has no convolutions to speed up, a clause that says so."""
    return next((why for key in keys for ending, why in _TRANSFORMER_DECODERS.items() if key.endswith(ending)), None)


def _without_ones(shape: Shape) -> Shape:
    """Libraries store the same layer as a matrix, or as a 2-D or 3-D convolution."""
    return tuple(size for size in shape if size != 1)


def _first_difference(expected: Mapping[str, Shape], found: Mapping[str, Shape]) -> str | None:
    for key, shape in expected.items():
        if key not in found:
            return f"{key} is missing"
        if _without_ones(found[key]) != _without_ones(shape):
            return f"{key} has shape {found[key]} instead of {shape}"
    return next((f"it has an extra weight {key}" for key in found if key not in expected), None)


def recognise(
    shapes: Mapping[str, Shape], config: Mapping[str, Any] | None = None, direction: Direction = DECODE
) -> Recognised:
    """Match the whole network, since other VAEs share a family's telltale keys. Raises UnknownVAEError.

    `config` is what the file or the host says about the VAE beyond its weights.
    """
    if direction is DECODE and (reason := transformer_decoder_in(shapes)):
        raise UnknownVAEError(reason)
    near_miss = None
    # torch.compile wraps a module under this name.
    plain_keys = {key.replace("_orig_mod.", ""): key for key in shapes}
    for family in _FAMILIES[direction]:
        for prefix in _prefixes(plain_keys, direction.network):
            inside = {plain[len(prefix) :]: key for plain, key in plain_keys.items() if plain.startswith(prefix)}
            renamed = {family.original_name(name): key for name, key in inside.items()}
            stored_keys = {name: key for name, key in renamed.items() if family.keys.match(name)}
            found = {name: tuple(shapes[key]) for name, key in renamed.items()}
            if description := family.describe_like(found, config):
                difference = _first_difference(description.weight_shapes, {name: found[name] for name in stored_keys})
                if difference is None:
                    return Recognised(description, stored_keys)
                near_miss = f"it resembles the {description.family} VAE, but {difference}"
    raise UnknownVAEError(
        near_miss or f"it is not one of the VAEs that Tacit {direction.verb}s ({SUPPORTED[direction]})"
    )
