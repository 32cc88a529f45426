"""What a diffusers VAE is just now: where it runs, its weights, and whether anything has altered it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...errors import UnknownVAEError
from ...vae.checkpoint import PLAIN_DTYPES
from ...vae.network.direction import DECODE, Direction

_OFFLOADING_HOOKS = {"group_offloading", "layer_execution_tracker", "lazy_prefetch_group_offloading"}
_OWNERS = ("diffusers.", "torch.nn.modules.")


def _belongs_to(direction: Direction, name: str) -> bool:
    others = ("encoder", "quant_conv") if direction is DECODE else ("decoder", "post_quant_conv")
    # Flux 2 holds its latent's statistics in `bn`, but it is the pipelines that apply them.
    return name.partition(".")[0] not in (*others, "bn")


def _hooks_of(module: torch.nn.Module) -> Mapping[str, Any]:
    return getattr(getattr(module, "_diffusers_hook", None), "hooks", {})


def _group_offloading(vae: torch.nn.Module) -> Iterator[Any]:
    return (hook.config for module in vae.modules() if (hook := _hooks_of(module).get("group_offloading")))


def _is_altered(module: torch.nn.Module, direction: Direction, padding_mode: str) -> bool:
    hooks, offloader = _hooks_of(module), getattr(module, "_hf_hook", None)
    pads = isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d) and module.kernel_size[-1] > 1
    return (
        not type(module).__module__.startswith(_OWNERS)
        or not {f"_{direction.verb}", "_conv_forward"}.isdisjoint(vars(module))
        or ("forward" in vars(module) and not hooks and offloader is None)
        or not hooks.keys() <= _OFFLOADING_HOOKS
        or (offloader is not None and not type(offloader).__module__.startswith(("accelerate.", "diffusers.")))
        or bool(module._forward_hooks or module._forward_pre_hooks)
        or (pads and module.padding_mode != padding_mode)
        or (isinstance(module, torch.nn.Dropout) and module.training and module.p > 0)
    )


def check_unaltered(vae: torch.nn.Module, direction: Direction, padding_mode: str) -> None:
    """The weights do not show a hook, or circular padding."""
    for name, module in vae.named_modules():
        if _belongs_to(direction, name) and _is_altered(module, direction, padding_mode):
            raise UnknownVAEError(f"other code has changed its {name or 'network'}")


def wants_gradients(vae: torch.nn.Module, direction: Direction, given: list[Any]) -> bool:
    weights = (weight for name, weight in vae.named_parameters() if _belongs_to(direction, name))
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in (*given, *weights))


def execution_device(vae: Any) -> torch.device:
    """Offloaded weights lie elsewhere."""
    hooks = (getattr(module, "_hf_hook", None) for module in vae.modules())
    devices = [getattr(hook, "execution_device", None) for hook in hooks]
    devices += [config.onload_device for config in _group_offloading(vae)]
    return torch.device(next((device for device in devices if device is not None), vae.device))


def weights_of(vae: torch.nn.Module, direction: Direction) -> dict[str, torch.Tensor]:
    if any(config.offload_to_disk_path for config in _group_offloading(vae)):
        raise UnknownVAEError("its weights are offloaded to disk")
    state = vae.state_dict()
    if any(weight.is_meta for weight in state.values()) and any(hasattr(each, "_hf_hook") for each in vae.modules()):
        from accelerate.utils.modeling import get_state_dict_offloaded_model

        state = get_state_dict_offloaded_model(vae)
    weights = {name: weight for name, weight in state.items() if _belongs_to(direction, name)}
    if any(
        type(each) is not torch.Tensor or each.dtype not in PLAIN_DTYPES or each.is_meta for each in weights.values()
    ):
        raise UnknownVAEError("its weights are quantised, sharded or not loaded")
    return weights


def _checksum(weight: torch.Tensor) -> torch.Tensor:
    """A sum for each half, so that a new order shows. In 32 bits, doubling or negating every value would cancel out."""
    raw = weight.flatten().view(torch.uint8)
    if len(raw) % 16 or raw.storage_offset() % 8:
        raw = torch.cat([raw, raw.new_zeros(-len(raw) % 16)])
    return raw.view(torch.int64).view(2, -1).sum(dim=1)


def fingerprint(weights: Mapping[str, torch.Tensor]) -> list[object]:
    """Of the values, since trainers and LoRA loaders change them through `.data`, which torch does not count.

    Whole numbers add up the same on any device, so offloading leaves it as it was.
    """
    sums = [_checksum(weight) for weight in weights.values()]
    by_device = [[each for each in sums if each.device == device] for device in {each.device: 0 for each in sums}]
    values = sorted(value for own in by_device for value in torch.stack(own).tolist())
    changes = [0 if weight.is_inference() else weight._version for weight in weights.values()]
    return [list(weights), values, changes]
