"""What makes ComfyUI build each of its conv3d VAEs, at the published width."""

import json
from typing import Any, NamedTuple

from ...vae.network.recipes import Shape

_LTX_KEY = "decoder.up_blocks.0.res_blocks.0.conv1.conv.weight"


class Family(NamedTuple):
    latent_channels: int
    telltales: dict[str, Shape]
    """Keys by which ComfyUI knows it, with the shapes that it reads."""
    config: dict[str, Any] | None = None
    """For a family whose structure is in its file's metadata."""

    @property
    def metadata(self) -> dict[str, str] | None:
        """As a safetensors file holds it."""
        return {"config": json.dumps({"vae": self.config})} if self.config else None


def _ltx_blocks(depths: tuple[int, ...], resamplers: list[tuple[str, int]], **options: bool) -> list[Any]:
    """From the pixels' end: runs of residual blocks, and between them resamplers with their channel multipliers."""
    blocks: list[Any] = [["res_x", {"num_layers": depths[0]}]]
    for (name, multiplier), depth in zip(resamplers, depths[1:], strict=True):
        blocks += [[name, {"multiplier": multiplier, **options}], ["res_x", {"num_layers": depth}]]
    return blocks


def _ltx_2(encoder_blocks: list[Any], decoder_blocks: list[Any], padding_mode: str) -> Family:
    config = {
        "dims": 3,
        "latent_channels": 128,
        "patch_size": 4,
        "norm_layer": "pixel_norm",
        "latent_log_var": "uniform",
        "causal_decoder": False,
        "timestep_conditioning": False,
        "spatial_padding_mode": padding_mode,
        "encoder_blocks": encoder_blocks,
        "decoder_blocks": decoder_blocks,
    }
    return Family(128, {_LTX_KEY: (1024,)}, config)


_LTX_2_FIRST_DOWNSAMPLERS = [("compress_space_res", 2), ("compress_time_res", 2), ("compress_all_res", 2)]

_WAN_KEY = {"decoder.middle.0.residual.0.gamma": (1,)}

WAN_FAMILIES = {
    "Wan 2.1": Family(
        16, {**_WAN_KEY, "decoder.head.0.gamma": (96,), "decoder.head.2.weight": (3,), "encoder.conv1.weight": (1, 3)}
    ),
    "Wan 2.2": Family(48, {**_WAN_KEY, "decoder.upsamples.0.upsamples.0.residual.2.weight": (1,)}),
}
"""Apart from the others, since their decoders have suites of their own."""

FAMILIES = {
    "LTX 0.9.0": Family(128, {_LTX_KEY: (512,)}),
    "LTX 0.9.1": Family(128, {_LTX_KEY: (1024,)}),
    "LTX 0.9.5": Family(128, {_LTX_KEY: (1024,), "encoder.down_blocks.1.conv.conv.bias": (1,)}),
    "LTX 2.0": _ltx_2(
        _ltx_blocks((4, 6, 6, 2, 2), [*_LTX_2_FIRST_DOWNSAMPLERS, ("compress_all_res", 2)]),
        _ltx_blocks((5, 5, 5, 5), [("compress_all", 2)] * 3, residual=True),
        "reflect",
    ),
    "LTX 2.3": _ltx_2(
        _ltx_blocks((4, 6, 4, 2, 2), [*_LTX_2_FIRST_DOWNSAMPLERS, ("compress_all_res", 1)]),
        _ltx_blocks(
            (4, 6, 4, 2, 2), [("compress_space", 2), ("compress_time", 2), ("compress_all", 1), ("compress_all", 2)]
        ),
        "zeros",
    ),
    "HunyuanVideo 1.5": Family(32, {"decoder.conv_in.conv.weight": (1, 32)}),
    "HunyuanVideo": Family(16, {"decoder.conv_in.conv.weight": (1, 16), "post_quant_conv.weight": (1, 16)}),
    "CogVideoX": Family(
        16,
        {
            "decoder.conv_in.conv.weight": (1, 16),
            "decoder.mid_block.resnets.0.norm1.norm_layer.weight": (1,),
            "encoder.conv_out.conv.weight": (32,),
        },
    ),
    "Mochi": Family(12, {"decoder.blocks.2.blocks.3.stack.5.weight": (1,)}),
    "Cosmos": Family(16, {"decoder.unpatcher3d.wavelets": (1,)}),
    "SeedVR2": Family(16, {"decoder.up_blocks.2.upsamplers.0.upscale_conv.weight": (1,)}),
}

_KL_KEYS = {"encoder.down.2.downsample.conv.weight": (1,)}

GROUP_NORM_FAMILIES = {
    "SDXL": Family(4, {**_KL_KEYS, "decoder.conv_in.weight": (512, 4), "post_quant_conv.weight": (4, 4)}),
    "Flux 1": Family(16, {**_KL_KEYS, "decoder.conv_in.weight": (512, 16)}),
    "Flux 2": Family(
        128,
        {**_KL_KEYS, "decoder.conv_in.weight": (512, 32), "post_quant_conv.weight": (32, 32), "bn.running_mean": (1,)},
    ),
    "SeedVR2": FAMILIES["SeedVR2"],
    "MiniMax H3": Family(
        24, {"decoder.transformer_blocks.0.scale1": (1,), "encoder.down.5.block.0.conv1.weight": (1,)}
    ),
}
"""SD 1.5's VAE has SDXL's structure."""
