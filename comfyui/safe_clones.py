"""Clones of a MODEL, CLIP or VAE whose products are routed. The network that they share is left as it was."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..kernels.gemm.padding import weight_merits_padding
from ..kernels.safe_gemm.guard import Guard
from ..kernels.safe_gemm.mode import safe_gemm
from . import host

_KEY = "tacit_safe_gemm"
_MERGING_METHODS = ("patch_weight_to_device", "patch_hook_weight_to_device")
_CLIP_METHODS = ("encode_token_weights", "generate")
_VAE_METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")


class _Guarded(NamedTuple):
    guard: Guard
    device: torch.device
    call: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.guard.run(self.device, self.call, *args, **kwargs)


def _unguarded(call: Callable[..., Any]) -> Callable[..., Any]:
    return call.call if isinstance(call, _Guarded) else call


def _layer_merits_padding(layer: torch.nn.Module, dtype: torch.dtype) -> bool:
    outs, ins, weight = (getattr(layer, name, None) for name in ("out_features", "in_features", "weight"))
    if not (isinstance(outs, int) and isinstance(ins, int)):
        return False
    # A quantised weight reports the dtype that it stands for.
    stored = getattr(weight, "storage_dtype", getattr(weight, "dtype", dtype))
    is_fp8 = "float8" in str(stored)
    return (is_fp8 or dtype != torch.float32) and weight_merits_padding(outs, ins, 1 if is_fp8 else 2)


def _guard(network: torch.nn.Module, route: str, device: torch.device, dtype: torch.dtype) -> Guard:
    return Guard(route, device, dtype, any(_layer_merits_padding(layer, dtype) for layer in network.modules()))


def _merge_safely(patcher: "weakref.ref[host.Patcher]", method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with safe_gemm():
        return method(patcher(), *args, **kwargs)


def _protect_merging(patcher: host.Patcher) -> None:
    """The host merges a LoRA as it loads a model. If the product fails, it only logs that and leaves the LoRA out."""
    for name in _MERGING_METHODS:
        if method := getattr(type(patcher), name, None):
            # A weak reference, since the host frees a model when its patcher goes.
            setattr(patcher, name, functools.partial(_merge_safely, weakref.ref(patcher), method))


def _follow_clone(parent: host.Patcher, clone: host.Patcher) -> None:
    _protect_merging(clone)
    # Some clones get a network of their own.
    for name, patch in clone.object_patches.items():
        if isinstance(patch, _Guarded) and getattr(patch.call, "__self__", None) is parent.model:
            method = types.MethodType(patch.call.__func__, clone.model)  # type: ignore[attr-defined]
            clone.object_patches[name] = patch._replace(call=method)


def _protect(patcher: host.Patcher) -> None:
    _protect_merging(patcher)
    host.on_clone(patcher, _KEY, _follow_clone)


def safe_model(model: host.Patcher, route: str) -> host.Patcher:
    dtype = model.get_model_object("manual_cast_dtype") or model.model_dtype()
    guard = _guard(model.model, route, model.load_device, dtype)
    clone = model.clone()
    _protect(clone)
    host.wrap_sampling(clone, _KEY, functools.partial(guard.run, model.load_device))
    return clone


def safe_clip(clip: host.CLIP, route: str) -> host.CLIP:
    device = clip.patcher.load_device
    # Text encoders compute in fp32, whatever their weights are.
    guard = _guard(clip.cond_stage_model, route, device, torch.float32)
    clone = clip.clone()
    _protect(clone.patcher)
    for name in _CLIP_METHODS:
        if hasattr(clone.cond_stage_model, name):
            call = _unguarded(clone.patcher.get_model_object(name))
            clone.patcher.add_object_patch(name, _Guarded(guard, device, call))
    return clone


def _guarded_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(self: host.VAE, *args: Any, **kwargs: Any) -> Any:
        return self.tacit_guard.run(torch.device(self.device), method, self, *args, **kwargs)

    vars(guarded)["without_safe_gemm"] = method
    return guarded


def _guarded_clone(clone: Callable[..., host.VAE]) -> Callable[..., host.VAE]:
    """Newer hosts have a `clone`, which makes a plain VAE."""

    def guarded(self: host.VAE, *args: Any, **kwargs: Any) -> host.VAE:
        twin = clone(self, *args, **kwargs)
        twin.tacit_guard = self.tacit_guard
        twin.__class__ = class_keeping_guard(twin, twin.__class__)
        return twin

    return guarded


@functools.cache
def _safe_class(vae_class: type) -> type:
    methods = {name: _guarded_method(getattr(vae_class, name)) for name in _VAE_METHODS if hasattr(vae_class, name)}
    if hasattr(vae_class, "clone"):
        methods["clone"] = _guarded_clone(vae_class.clone)
    return type(f"Safe{vae_class.__name__}", (vae_class,), methods)


def class_keeping_guard(vae: host.VAE, vae_class: type) -> type:
    """`vae_class`, made safe if `vae` is and that class is not."""
    is_safe = hasattr(getattr(vae_class, "decode", None), "without_safe_gemm")
    return _safe_class(vae_class) if hasattr(vae, "tacit_guard") and not is_safe else vae_class


def safe_vae(vae: host.VAE, route: str) -> host.VAE:
    """A subclass, and not a patch on the network, so that it can still be accelerated and copied again."""
    if hasattr(vae, "throw_exception_if_invalid"):
        vae.throw_exception_if_invalid()
    device = torch.device(vae.device)
    guard = _guard(vae.first_stage_model, route, device, vae.vae_dtype)
    twin: host.VAE = object.__new__(vae.__class__ if hasattr(vae, "tacit_guard") else _safe_class(vae.__class__))
    twin.__dict__.update(vars(vae), tacit_guard=guard)
    # Another node's wrappers, which hide the class's methods.
    for name in vars(vae).keys() & _VAE_METHODS:
        setattr(twin, name, _Guarded(guard, device, _unguarded(vars(vae)[name])))
    return twin
