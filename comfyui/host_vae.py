"""Makes an Autoencoder of a ComfyUI VAE, provided that the engine would compute what the VAE does."""

import copy
import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import InputError, UnknownVAEError
from ..kernels.runtime.card import card_of
from ..vae.autoencoder import Autoencoder
from ..vae.checkpoint import PLAIN_DTYPES, Checkpoint
from ..vae.devices import DTYPES, choose_device
from ..vae.families.recognition import Recognised, recognise
from ..vae.network.direction import DECODE, ENCODE, Direction
from ..vae.zero_gaps import zero_gap_in
from . import host

_LTX_SETTINGS = ("decode_timestep", "decode_noise_scale")
_H3_SETTINGS = ("tiling", "tile_size", "tile_overlap_min", "clip_length", "token_drop")
# With these an AutoencoderKL ends in tanh, or draws its latent at random.
_KL_SETTINGS = ("tanh_out", "sample")
_CONVOLUTIONS = torch.nn.Conv2d, torch.nn.Conv3d


@dataclass
class _Known:
    version: object
    recognised: Recognised | str
    """Or why not."""
    autoencoder: Autoencoder | None = None


# Packing outlasts a run, and goes when the host drops the VAE's network.
_known: weakref.WeakKeyDictionary[torch.nn.Module, dict[Direction, _Known]] = weakref.WeakKeyDictionary()


def _config_of(network: torch.nn.Module, direction: Direction) -> dict[str, Any] | None:
    """As its modules hold it now, since other packs' nodes change LTX's noise and timestep, and H3's tiles."""
    if all(hasattr(network, name) for name in _H3_SETTINGS):
        return {name: getattr(network, name) for name in _H3_SETTINGS}
    half: Any = getattr(network, direction.network, None)
    try:
        config = {
            f"{direction.network}_blocks": copy.deepcopy(half.blocks_desc),
            "norm_layer": {"PixelNorm": "pixel_norm"}.get(name := type(half.conv_norm_out).__name__, name),
            "patch_size": half.patch_size,
            "spatial_padding_mode": half.conv_in.conv.padding_mode,
        }
        if direction is ENCODE:
            return config
        return config | {
            "causal_decoder": half.causal,
            "timestep_conditioning": half.timestep_conditioning,
            **{name: getattr(network, name) for name in _LTX_SETTINGS if hasattr(network, name)},
            **({} if network.timestep_conditioning else {"decode_noise_scale": 0}),
        }
    except AttributeError:
        return None


def _is_altered(module: torch.nn.Module, direction: Direction, padding_mode: str) -> bool:
    # A module is slow to say that it lacks an attribute.
    own, pads = vars(module), isinstance(module, _CONVOLUTIONS) and module.kernel_size[-1] > 1
    return (
        not type(module).__module__.startswith(("comfy.", "torch.nn."))
        or not own.keys().isdisjoint(("forward", direction.verb, "_conv_forward"))
        or bool(module._forward_hooks or module._forward_pre_hooks)
        or any(own.get(setting) is True for setting in _KL_SETTINGS)
        or (pads and module.padding_mode != padding_mode)
    )


def _scales_pixels_as_usual(vae: host.VAE, direction: Direction) -> bool:
    probe = torch.tensor([-2.0, -0.5, 0.5, 2.0]).expand(1, 3, 1, 1, -1)
    if direction is ENCODE:
        return torch.equal(vae.process_input(probe.clone()), 2 * probe - 1)
    return torch.equal(vae.process_output(probe.clone()), ((probe + 1) / 2).clamp(0, 1))


def _formats_latents_as_usual(vae: host.VAE, gain: float) -> bool:
    probe = torch.tensor([-2.0, 0.5]).view(1, 1, 1, 1, 2)
    format_encoded = getattr(vae, "format_encoded", None)
    return torch.equal(format_encoded(probe.clone()) if format_encoded else probe, gain * probe)


def _check_unaltered(vae: host.VAE, direction: Direction, stored_keys: dict[str, str], padding_mode: str) -> None:
    """The weights do not show what other packs have done to a VAE, such as circular padding or a hook."""
    network, patcher = vae.first_stage_model, vae.patcher
    owners = {key.partition(".")[0] for key in stored_keys.values()}
    owners |= {"regularization"} if direction is ENCODE else set()
    parts = (part.named_modules(prefix=name) for name, part in network.named_children() if name in owners)
    for name, module in itertools.chain([("", network)], *parts):
        if _is_altered(module, direction, padding_mode):
            raise UnknownVAEError(f"another node has changed its {name or 'network'}")
    # A node that sets `vae_dtype` also leaves this patch, which no VAE's network reads.
    object_patches = patcher.object_patches.keys() - {"manual_cast_dtype"}
    if patcher.model is not network or object_patches or getattr(patcher, "weight_wrapper_patches", None):
        raise UnknownVAEError("another node has patched its network")
    if not _scales_pixels_as_usual(vae, direction):
        raise UnknownVAEError("another node has changed how it scales its pixels")


def _auto_dtype(vae: host.VAE) -> torch.dtype | None:
    """Without bf16, the host gives fp32 to a VAE that could overflow fp16. The engine recovers from that."""
    card = card_of(choose_device(vae.device))
    lacks_only_bf16 = card is not None and card.has_tensor_cores and card.capability >= (7, 5) and not card.has_bf16
    return torch.float16 if lacks_only_bf16 and host.chose_fp32_for_want_of_bf16(vae) else None


def autoencoder_of(vae: host.VAE, direction: Direction = DECODE) -> Autoencoder:
    """For one direction. Raises UnknownVAEError, whose text completes "... because"."""
    if hasattr(vae, "tacit_autoencoder"):  # The headless runner's VAE.
        return vae.tacit_autoencoder
    if not host.is_stock_vae(vae, direction.verb):
        raise UnknownVAEError(f"another pack provides its {direction.doing}")
    network = vae.first_stage_model
    if not isinstance(network, torch.nn.Module):
        raise UnknownVAEError("it has no weights")
    parameters, config = network.state_dict(keep_vars=True), _config_of(network, direction)
    shapes = {key: tuple(weight.shape) for key, weight in parameters.items()}
    version = (vae.patcher.patches_uuid, vae.device, vae.vae_dtype, config, shapes)
    known = _known.setdefault(network, {}).get(direction)
    # Recognising takes milliseconds, which show in a still image's time.
    if not known or known.version != version:
        try:
            known = _Known(version, recognise(shapes, config, direction))
        except UnknownVAEError as reason:
            known = _Known(version, str(reason))
        _known[network][direction] = known
    if isinstance(recognised := known.recognised, str):
        raise UnknownVAEError(recognised)
    description, stored_keys = recognised
    _check_unaltered(vae, direction, stored_keys, (config or {}).get("spatial_padding_mode", "zeros"))
    if direction is ENCODE and not _formats_latents_as_usual(vae, description.latent_gain):
        raise UnknownVAEError("another node has changed how it scales its latents")
    for key in stored_keys.values():
        if type(parameters[key].data) is not torch.Tensor or parameters[key].dtype not in PLAIN_DTYPES:
            raise UnknownVAEError("its weights are quantised")
    if vae.vae_dtype not in DTYPES.values():
        raise UnknownVAEError(f"it is set to compute in {vae.vae_dtype}")

    if known.autoencoder is None:
        stored = host.effective_weights(vae, stored_keys.values())
        if gap := zero_gap_in(stored):
            raise InputError(f"The VAE's file {gap}")
        # The host cannot see or evict our packed weights, so they leave the GPU between runs.
        known.autoencoder = Autoencoder(
            Checkpoint.of(recognised, stored, config),
            vae.device,
            vae.vae_dtype,
            resident=False,
            auto_dtype=_auto_dtype(vae),
        )
    return known.autoencoder
