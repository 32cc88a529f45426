"""The tiny VAE: its starting weights, and its checkpoint in the original names."""

import re
from typing import Any

import torch

from ...vae.families import wan21

# The widest multiple of 8 whose fp16 file stays under 8 MB.
_WIDTH = 16


def _start_pointwise(name: str, weight: torch.Tensor) -> None:
    """Leaves a convolution one tap, at the newest frame's centre, so that it mixes channels and moves nothing."""
    weight.zero_()
    newest = weight[:, :, -1] if weight.ndim == 5 else weight
    tap = newest[:, :, newest.shape[2] // 2, newest.shape[3] // 2]
    outputs, inputs = tap.shape
    if ".time_conv." in name:
        # The first frame skips these layers, and only the identity treats the other frames alike.
        tap.copy_(torch.eye(inputs).repeat(outputs // inputs, 1))
    else:
        tap.copy_(torch.nn.init.orthogonal_(torch.empty(outputs, inputs), gain=max(outputs / inputs, 1) ** 0.5))


@torch.no_grad()
def untrained_vae() -> Any:
    """Every residual branch starts at zero, so the network starts shallow and learns at once."""
    from diffusers import AutoencoderKLWan

    vae = AutoencoderKLWan(base_dim=_WIDTH, z_dim=wan21.LATENT_CHANNELS)
    for name, weight in vae.named_parameters():
        if re.search(r"\.(conv2|proj)\.", name):
            weight.zero_()
        elif name.endswith(".weight") and not re.search(r"\.(conv1|to_qkv)\.", name):
            _start_pointwise(name, weight)
    vae.decoder.conv_out.weight.mul_(0.3)
    # A small variance, or sampling noise would drown the picture in the first steps.
    vae.quant_conv.weight[wan21.LATENT_CHANNELS :] = 0
    vae.quant_conv.bias[wan21.LATENT_CHANNELS :] = -6
    return vae


def _original_name(key: str) -> str:
    if key.startswith("quant_conv."):
        return key.replace("quant_conv.", "conv1.")
    if not key.startswith("encoder."):
        return wan21.original_name(key)
    # The encoder's layers are named as the decoder's are, except for its list of blocks.
    like_decoder = key.replace("encoder.", "decoder.").replace("down_blocks.", "resnets.")
    return wan21.original_name(like_decoder).replace("decoder.", "encoder.").replace("resnets.", "downsamples.")


def checkpoint(vae: Any) -> dict[str, torch.Tensor]:
    """Encoder and decoder in fp16, as ComfyUI names them."""
    return {_original_name(key): weight.half().cpu().contiguous() for key, weight in vae.state_dict().items()}
