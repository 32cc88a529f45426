"""Gives diffusers' LTX modules the names and the configuration of the original file."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ...errors import UnknownVAEError
from ...vae.families.ltx import DEVIATION, LATENT_CHANNELS, MEAN
from ...vae.families.ltx_config import SPLITS
from ...vae.network.direction import DECODE, Direction

_KINDS = {(frames, side, side): kind for kind, (frames, side) in SPLITS.items()}
_NAMES_WITHIN = {".conv_shortcut.conv.": ".conv_shortcut.", ".norm3.": ".norm3.norm."}
_LAYER_NORM_EPSILON = 1e-6


class _Block(NamedTuple):
    kind: str
    options: dict[str, Any]
    names: dict[str, str]
    """How its weights' names start in diffusers, and what that becomes below the original's block."""


def _ratio(wide: int, narrow: int) -> int:
    return max(wide, narrow) // min(wide, narrow)


def _residual_blocks(name: str, owner: Any) -> _Block:
    names = {f"{name}.resnets.": "res_blocks.", f"{name}.time_embedder.": "time_embedder."}
    return _Block("res_x", {"num_layers": len(owner.resnets)}, names)


def _width_change(name: str, block: Any) -> _Block:
    return _Block("res_x_y", {"multiplier": _ratio(*block.conv1.conv.weight.shape[:2])}, {f"{name}.": ""})


def _decoder_blocks(decoder: Any) -> Iterator[_Block]:
    yield _residual_blocks("decoder.mid_block", decoder.mid_block)
    for index, level in enumerate(decoder.up_blocks):
        name = f"decoder.up_blocks.{index}"
        if level.conv_in is not None:
            yield _width_change(f"{name}.conv_in", level.conv_in)
        for up in level.upsamplers or ():
            kind = _KINDS[tuple(up.stride)]
            if up.residual and kind != "compress_all":
                raise UnknownVAEError("it has a shortcut around an upsampler that the engine runs without one")
            yield _Block(
                kind, {"multiplier": up.upscale_factor, "residual": up.residual}, {f"{name}.upsamplers.0.": ""}
            )
        yield _residual_blocks(name, level)


def _encoder_blocks(encoder: Any) -> Iterator[_Block]:
    for index, level in enumerate(encoder.down_blocks):
        name = f"encoder.down_blocks.{index}"
        yield _residual_blocks(name, level)
        for down in level.downsamplers or ():
            names = {f"{name}.downsamplers.0.": ""}
            if hasattr(down, "group_size"):
                folded = down.stride[0] * down.stride[1] * down.stride[2]
                yield _Block(f"{_KINDS[tuple(down.stride)]}_res", {"multiplier": folded // down.group_size}, names)
            else:
                yield _Block("compress_all", {}, names)
        if getattr(level, "conv_out", None) is not None:
            yield _width_change(f"{name}.conv_out", level.conv_out)
    yield _residual_blocks("encoder.mid_block", encoder.mid_block)


def _renamed(weights: Mapping[str, torch.Tensor], blocks: list[_Block], list_name: str) -> dict[str, torch.Tensor]:
    starts = {f"decoder.{name}": f"decoder.last_{name}" for name in ("time_embedder.", "scale_shift_table")}
    for index, block in enumerate(blocks):
        starts |= {start: f"{list_name}.{index}.{inner}" for start, inner in block.names.items()}

    def original_name(key: str) -> str:
        key = next((new + key.removeprefix(start) for start, new in starts.items() if key.startswith(start)), key)
        for part, new in _NAMES_WITHIN.items():
            key = key.replace(part, new)
        return key

    return {original_name(key): weight for key, weight in weights.items()}


def _timestep(weights: Mapping[str, torch.Tensor], timesteps: Any) -> dict[str, Any]:
    if (scale := weights.get("decoder.timestep_scale_multiplier")) is None:
        return {}
    if not isinstance(timesteps, torch.Tensor) or len(timesteps.unique()) != 1:
        raise UnknownVAEError("this call gives no timestep, or a different one for each clip")
    # Rounded as diffusers rounds it. Its pipelines add the noise themselves.
    timestep = float((timesteps.cpu() * scale.cpu()).flatten()[0]) / float(scale)
    return {"timestep_conditioning": True, "decode_timestep": timestep, "decode_noise_scale": 0}


def translate_ltx(
    vae: Any, direction: Direction, weights: Mapping[str, torch.Tensor], arguments: dict[str, Any]
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    half, settings = getattr(vae, direction.network), vae.config
    is_causal = bool(arguments.pop("causal", False) or settings[f"{direction.network}_causal"])
    if any("per_channel_scale" in key for key in weights):
        raise UnknownVAEError("its decoder draws noise from torch's own generator")
    if settings.patch_size_t != 1 or settings.resnet_norm_eps != _LAYER_NORM_EPSILON:
        raise UnknownVAEError("its configuration is none of LTX's own")
    config = {
        "norm_layer": "pixel_norm",
        "patch_size": settings.patch_size,
        "spatial_padding_mode": half.conv_in.conv.padding_mode,
    }
    if direction is DECODE:
        blocks, list_name = list(_decoder_blocks(half)), "decoder.up_blocks"
        config["decoder_blocks"] = [[block.kind, block.options] for block in reversed(blocks)]
        config |= {"causal_decoder": is_causal, **_timestep(weights, arguments.pop("temb", None))}
    elif is_causal:
        blocks, list_name = list(_encoder_blocks(half)), "encoder.down_blocks"
        config["encoder_blocks"] = [[block.kind, block.options] for block in blocks]
    else:
        raise UnknownVAEError("its encoder is not causal")
    # Its pipelines apply the latent's statistics themselves.
    plain = {MEAN: torch.zeros(LATENT_CHANNELS), DEVIATION: torch.ones(LATENT_CHANNELS)}
    return _renamed(weights, blocks, list_name) | plain, config
