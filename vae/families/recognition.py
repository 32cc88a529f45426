"""Recognising a decoder or an encoder from the names and shapes of its weights."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...errors import UnknownVAEError
from ..network.description import Description
from ..network.direction import DECODE, ENCODE, Direction
from ..network.recipes import Shape
from . import hunyuan15, hunyuan15_encoder, ltx, ltx_encoder, wan21, wan22, wan_encoder

_FAMILIES = {DECODE: (wan21, wan22, ltx, hunyuan15), ENCODE: (wan_encoder, ltx_encoder, hunyuan15_encoder)}
SUPPORTED = "Wan 2.1, Wan 2.2, Qwen-Image, LTX and HunyuanVideo 1.5"

VAES_BY_LATENT_CHANNELS = {
    4: "Stable Diffusion 1.5 or SDXL",
    12: "Mochi",
    16: "Wan 2.1 or Qwen-Image",
    32: "HunyuanVideo 1.5",
    48: "Wan 2.2",
    128: "LTX",
}


class Recognised(NamedTuple):
    description: Description
    stored_keys: dict[str, str]
    """For each weight that the description names, its key in the checkpoint."""


def _prefixes(keys: Iterable[str], network: str) -> list[str]:
    """Where a VAE may sit: at the top, or under a name such as `vae.` in a full checkpoint."""
    return sorted({"", *(key[: key.index(f".{network}.") + 1] for key in keys if f".{network}." in key)})


def _first_difference(expected: Mapping[str, Shape], found: Mapping[str, Shape]) -> str | None:
    for key, shape in expected.items():
        if key not in found:
            return f"{key} is missing"
        if found[key] != shape:
            return f"{key} has shape {found[key]} instead of {shape}"
    return next((f"it has an extra weight {key}" for key in found if key not in expected), None)


def recognise(
    shapes: Mapping[str, Shape], config: Mapping[str, Any] | None = None, direction: Direction = DECODE
) -> Recognised:
    """Match the whole network, since other VAEs share a family's telltale keys. Raises UnknownVAEError.

    `config` is what the file or the host says about the VAE beyond its weights.
    """
    near_miss = None
    # torch.compile wraps a module under this name.
    plain_keys = {key.replace("_orig_mod.", ""): key for key in shapes}
    for family in _FAMILIES[direction]:
        for prefix in _prefixes(plain_keys, direction.network):
            inside = {plain[len(prefix) :]: key for plain, key in plain_keys.items() if plain.startswith(prefix)}
            renamed = {family.original_name(name): key for name, key in inside.items()}
            stored_keys = {name: key for name, key in renamed.items() if family.KEYS.match(name)}
            found = {name: tuple(shapes[key]) for name, key in renamed.items()}
            if description := family.describe_like(found, config):
                difference = _first_difference(description.weight_shapes, {name: found[name] for name in stored_keys})
                if difference is None:
                    return Recognised(description, stored_keys)
                near_miss = f"it resembles the {description.family} VAE, but {difference}"
    raise UnknownVAEError(near_miss or f"it is not one of the VAEs that Tacit {direction.verb}s ({SUPPORTED})")
