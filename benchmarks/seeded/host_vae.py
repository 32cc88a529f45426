"""A real `comfy.sd.VAE` with seeded weights, and no file.

ComfyUI builds the network from a family's telltale keys alone. The weights are seeded at the moment when it would
cast the empty ones, so the sizes and dtypes that it notes afterwards are those of a VAE from a file.
"""

import math
import uuid
from unittest import mock

import torch

from ...comfyui.host import VAE
from ...vae.engine.memory import CPU
from .host_families import FAMILIES, Family

# Mochi and Cosmos, whose last layers would otherwise push most pixels past the clamp, where no error shows.
_DAMPING = {"decoder.output_proj.weight": 1 / 4, "decoder.conv_out.1.conv3d.weight": 1 / 16}


def _weight(key: str, noise: torch.Tensor) -> torch.Tensor:
    """Keeps activations near 1, with biases and gains that a wrong kernel cannot ignore."""
    if key.endswith("weight") and noise.ndim > 1:
        return noise * _DAMPING.get(key, 1) / math.sqrt(noise[0].numel())
    is_gain = key.endswith(("weight", "gamma", "std-of-means", "latent_std", "latents_std", "running_var"))
    return 0.1 * noise + is_gain


def _seed(network: torch.nn.Module, dtype: torch.dtype, generator: torch.Generator, with_encoder: bool) -> None:
    for key, tensor in network.state_dict(keep_vars=True).items():
        if not tensor.is_floating_point():
            continue
        if key.startswith("encoder.") and not with_encoder:
            tensor.data = torch.zeros(tensor.shape, dtype=dtype)
            continue
        if key.endswith("timestep_scale_multiplier"):  # A constant, which scales an angle.
            weight = tensor.data
        else:
            weight = _weight(key, torch.randn(tensor.shape, generator=generator, device=generator.device))
        # What has been through both 16-bit types is exact in either, so every dtype gets the same weights.
        tensor.data = weight.bfloat16().half().to(dtype).cpu()


def seeded_vae(
    family: Family,
    device: torch.device,
    dtype: torch.dtype | None,
    *,
    drawn_on: torch.device = CPU,
    with_encoder: bool = True,
) -> VAE:
    """No `dtype` means ComfyUI's choice. The weights depend on the last two arguments, and wait on the CPU."""
    import comfy.sd

    cast = torch.nn.Module.to

    def seed_and_cast(network: torch.nn.Module, chosen: torch.dtype) -> torch.nn.Module:
        _seed(network, chosen, torch.Generator(drawn_on).manual_seed(0), with_encoder)
        return cast(network, chosen)

    telltales = {key: torch.empty(shape) for key, shape in family.telltales.items()}
    with mock.patch.multiple(torch.nn.Module, to=seed_and_cast, load_state_dict=lambda *_, **__: ([], [])):
        return comfy.sd.VAE(telltales, device, dtype=dtype, metadata=family.metadata)


def published_vae(name: str, device: torch.device, dtype: torch.dtype | None = None) -> VAE:
    """At the published width, for decoding only. A GPU draws other weights than the CPU does, and far sooner."""
    return seeded_vae(FAMILIES[name], device, dtype, drawn_on=device, with_encoder=False)


def zero_noise(vae: VAE) -> VAE:
    """Changes `vae`, if it is a version of LTX that adds unseeded noise."""
    network = vae.first_stage_model
    if getattr(network, "timestep_conditioning", False):
        network.decode_noise_scale = 0.0
        for key, parameter in network.named_parameters():
            if "per_channel_scale" in key:
                parameter.data = torch.zeros_like(parameter)
        # How the host says that weights have changed, so that none packed earlier are used.
        vae.patcher.patches_uuid = uuid.uuid4()
    return vae
