"""What an LTX VAE's weights do not show. Files hold it in their metadata, but for three early versions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from ...errors import UnknownVAEError
from ...kernels.conv.problem import PADDING_MODES
from ..network.recipes import Shape

T = TypeVar("T")

SPLITS = {"compress_all": (2, 2), "compress_space": (1, 2), "compress_time": (2, 1)}
"""For each kind of upsampler, the frames and the side of the square that it makes of a pixel."""
STRIDES = SPLITS | {f"{kind}_res": size for kind, size in SPLITS.items()} | {"compress_all_x_y": (2, 2)}
"""For each kind of downsampler, the frames and the side of the square that it makes a pixel of."""
_LARGEST, _WIDEST = 1000, 2**14
_PRUNED_WIDTHS = ("in_channels", "out_channels")


class Block(NamedTuple):
    kind: str
    layers: int = 1
    multiplier: int = 1
    """By this a decoder's block narrows the frames, and an encoder's widens them."""
    residual: bool = False
    noise: bool = False
    channels_in: int = 0
    channels: int = 0
    """A pruned decoder gives these two in place of a multiplier."""


@dataclass(frozen=True)
class Config:
    blocks: tuple[Block, ...]
    """In the order in which they run."""
    timestep: float | None = None
    noise_share: float = 0
    padding_mode: str = "reflect"
    causal: bool = False
    patch: int = 4


_TIMESTEP, _NOISE_SHARE = 0.05, 0.025
_RESIZE, _UP_AND_HALVE, _TWOFOLD = (
    Block("compress_all"),
    Block("compress_all", 1, 2, True),
    Block("res_x_y", multiplier=2),
)
_THREE, _FOUR, _FIVE = (Block("res_x", layers) for layers in (3, 4, 5))
_NOISY_LEVELS = (block for layers in (7, 6, 5) for block in (_UP_AND_HALVE, Block("res_x", layers, noise=True)))

VERSION_0_9_0 = Config((_FOUR, _THREE, _RESIZE, _THREE, _TWOFOLD, _RESIZE, _THREE, _TWOFOLD, _RESIZE, _FOUR))
VERSION_0_9_1 = Config((Block("res_x", 8), *_NOISY_LEVELS), _TIMESTEP, _NOISE_SHARE)
VERSION_0_9_5 = Config((_FIVE, *(_UP_AND_HALVE, _FIVE) * 3), _TIMESTEP, _NOISE_SHARE)

_TWO, _SIX = Block("res_x", 2), Block("res_x", 6)
_SPACE, _TIME, _ALL = (Block(f"compress_{axes}_res", 1, 2, True) for axes in ("space", "time", "all"))
_ENCODER = Config((), padding_mode="zeros", causal=True)

ENCODER_0_9_0 = replace(
    _ENCODER, blocks=(_FOUR, _RESIZE, _TWOFOLD, _THREE, _RESIZE, _TWOFOLD, _THREE, _RESIZE, _THREE, _FOUR)
)
ENCODER_0_9_5 = replace(_ENCODER, blocks=(_FOUR, _SPACE, _SIX, _TIME, _SIX, _ALL, _TWO, _ALL, _TWO))


def encoder_suggested_by(shapes: Mapping[str, Shape]) -> Config:
    """Only the decoder tells 0.9.5 from later versions, whose encoders may pad in another way."""
    return ENCODER_0_9_5 if config_suggested_by(shapes) is VERSION_0_9_5 else ENCODER_0_9_0


def config_suggested_by(shapes: Mapping[str, Shape]) -> Config:
    if "decoder.last_scale_shift_table" in shapes:
        return VERSION_0_9_1 if any(".per_channel_scale" in key for key in shapes) else VERSION_0_9_5
    if any(".conv_shortcut." in key for key in shapes):
        return VERSION_0_9_0
    raise UnknownVAEError("it is an LTX VAE without the configuration that its original file has in its metadata")


def _refusal(name: str, value: object) -> UnknownVAEError:
    return UnknownVAEError(f"it is an LTX VAE whose configuration has {name} {value!r:.80}, which Tacit does not run")


def _choice(settings: Mapping[str, Any], name: str, default: T, *allowed: T) -> T:
    if (value := settings.get(name, default)) not in allowed:
        raise _refusal(name, value)
    return allowed[allowed.index(value)]


def _flag(settings: Mapping[str, Any], name: str) -> bool:
    return bool(settings.get(name))


def _count(settings: Mapping[str, Any], name: str, default: int | None, most: int = _LARGEST) -> int:
    if not isinstance(value := settings.get(name, default), int) or not 0 < value <= most:
        raise _refusal(name, value)
    return value


def _number(settings: Mapping[str, Any], name: str, default: float) -> float:
    if not isinstance(value := settings.get(name, default), int | float) or not abs(value) <= _LARGEST:
        raise _refusal(name, value)
    return value


def _block(entry: Any) -> Block:
    match entry:
        case [str(kind), int(layers)]:
            return _block([kind, {"num_layers": layers}])
        case ["res_x", Mapping() as options]:
            return Block("res_x", _count(options, "num_layers", None), noise=_flag(options, "inject_noise"))
        case ["res_x_y", Mapping() as options]:
            widths = (_count(options, name, None, _WIDEST) if name in options else 0 for name in _PRUNED_WIDTHS)
            return Block("res_x_y", 1, _count(options, "multiplier", 2), False, _flag(options, "inject_noise"), *widths)
        case [str(kind), Mapping() as options] if kind in SPLITS:
            return Block(
                kind, 1, _count(options, "multiplier", 1), kind == "compress_all" and _flag(options, "residual")
            )
    raise _refusal("the block", entry)


def _encoder_block(entry: Any) -> Block:
    match entry:
        case [str(kind), int(layers)]:
            return _encoder_block([kind, {"num_layers": layers}])
        case ["res_x", Mapping() as options]:
            return Block("res_x", _count(options, "num_layers", None))
        case [str(kind), Mapping()] if kind in SPLITS:
            return Block(kind)
        case [str(kind), Mapping() as options] if kind in STRIDES or kind == "res_x_y":
            return Block(kind, 1, _count(options, "multiplier", 2), kind.endswith("_res"))
    raise _refusal("the block", entry)


def _listed_blocks(settings: Mapping[str, Any], name: str) -> Sequence[Any]:
    _choice(settings, "dims", 3, 3)
    _choice(settings, "norm_layer", "group_norm", "pixel_norm")
    blocks = settings.get(name, settings.get("blocks"))
    if not isinstance(blocks, list | tuple):
        raise _refusal(name, blocks)
    return blocks


def parse_encoder_config(settings: Mapping[str, Any]) -> Config:
    """Raises UnknownVAEError."""
    if isinstance(own := settings.get("encoder"), Mapping):  # LTX 2.5's file with the diffusion decoder.
        settings = {"norm_layer": "pixel_norm", "patch_size": 4, **own}
    return replace(
        _ENCODER,
        blocks=tuple(map(_encoder_block, _listed_blocks(settings, "encoder_blocks"))),
        padding_mode=_choice(settings, "spatial_padding_mode", "zeros", *PADDING_MODES),
        patch=_count(settings, "patch_size", 1),
    )


def parse_config(settings: Mapping[str, Any]) -> Config:
    """The decoder's. Raises UnknownVAEError."""
    blocks = _listed_blocks(settings, "decoder_blocks")
    conditioned = _flag(settings, "timestep_conditioning")
    return Config(
        # They are listed from the picture down.
        tuple(map(_block, reversed(blocks))),
        _number(settings, "decode_timestep", _TIMESTEP) if conditioned else None,
        _number(settings, "decode_noise_scale", _NOISE_SHARE) if conditioned else 0,
        _choice(settings, "spatial_padding_mode", "reflect", *PADDING_MODES),
        _flag(settings, "causal_decoder"),
        _count(settings, "patch_size", 1),
    )
