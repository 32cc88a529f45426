"""Puts the engine behind the `decode` and `encode` of a diffusers autoencoder."""

import functools
import inspect
import json
from typing import Any, TypeVar

import torch

from ...environment import OLDEST_TORCH
from ...errors import InputError, UnknownVAEError
from ...kernels.runtime.card import card_of
from ...kernels.runtime.card_table import is_geforce
from ...log import warn, warn_once
from ...vae.checkpoint import read_checkpoint
from ...vae.devices import DTYPES, choose_device, choose_dtype
from ...vae.network.direction import DECODE, ENCODE, Direction
from ...vae.options import Options
from .classes import class_of
from .engine import Engine
from .module_state import check_unaltered, execution_device, fingerprint, wants_gradients, weights_of

VAE = TypeVar("VAE")

# torch 2.0 has no `compiler`, and the package must still load there.
_never_compiled = torch.compiler.disable if hasattr(torch, "compiler") else lambda method: method

_FOR_SPEED = "For speed: accelerate(vae, dtype=torch.bfloat16)"


def _tf32_is_faster(dtype: torch.dtype, device: torch.device) -> bool:
    """The engine keeps all of fp32's digits. A GeForce's TF32 is no quicker than its fp32."""
    card = card_of(device)
    has_fast_tf32 = card is not None and card.capability >= (8, 0) and not is_geforce(card.name)
    # Once torch's newer setting has been used, reading the older one raises.
    cudnn: Any = torch.backends.cudnn
    allows_tf32 = cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32
    return dtype == torch.float32 and has_fast_tf32 and cudnn.enabled and allows_tf32


class _Method:
    """Stands in for one method of one VAE. It looks at that VAE anew in each call, since anything may have changed."""

    def __init__(self, vae: Any, verb: str, options: Options, dtype: torch.dtype | None) -> None:
        self._vae, self._verb, self._options, self._dtype = vae, verb, options, dtype
        self._known: tuple[object, Engine] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the VAE packs its own weights."""
        return vars(self) | {"_known": None}

    @property
    def __wrapped__(self) -> Any:
        """diffusers' own. Pipelines read its signature."""
        return getattr(type(self._vae), self._verb).__get__(self._vae)

    def _dtype_of_results(self, device: torch.device) -> torch.dtype:
        return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else self._vae.dtype

    def _engine(self, direction: Direction, arguments: dict[str, Any], device: torch.device) -> Engine:
        vae, kind, dtype = self._vae, class_of(self._vae), self._dtype or self._dtype_of_results(device)
        if dtype not in DTYPES.values():
            raise UnknownVAEError(f"it is set to compute in {dtype}")
        if self._dtype is None and self._options == Options() and _tf32_is_faster(dtype, device):
            raise UnknownVAEError(f"it is in fp32, where this card's TF32 is faster than the engine. {_FOR_SPEED}")
        own = weights_of(vae, direction)
        weights, config = kind.translate(vae, direction, own, arguments)
        # It only matters to a decoder that draws noise, and those are left to diffusers.
        if unknown := [name for name, value in arguments.items() if value is not None and name != "generator"]:
            raise UnknownVAEError(f"this call gives it {unknown[0]}")
        check_unaltered(vae, direction, (config or {}).get("spatial_padding_mode", "zeros"))
        version = fingerprint(own), config, device, dtype
        if self._known is None or self._known[0] != version:
            self._known = None
            try:
                checkpoint = read_checkpoint(weights, {"config": json.dumps({"vae": config})}, direction)
            except InputError as error:  # The advice that follows is for those who load a file.
                raise UnknownVAEError(str(error).partition(". ")[0]) from error
            self._known = version, Engine(checkpoint, kind, device, dtype)
        if dtype == torch.float32 and device.type == "cuda" and self._dtype is None:
            warn_once(f"This VAE is in fp32, which gains little. {_FOR_SPEED}.")
        return self._known[1]

    @_never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from diffusers.models.autoencoders.vae import DecoderOutput
        from diffusers.models.modeling_outputs import AutoencoderKLOutput

        from .posterior import Posterior

        vae, direction = self._vae, DECODE if self._verb == DECODE.verb else ENCODE
        # Before 0.42, the decorator on diffusers' methods hides their signatures.
        decorated = getattr(type(vae), self._verb)
        method = inspect.getclosurevars(decorated).nonlocals.get("method", decorated)
        arguments = inspect.signature(method.__get__(vae)).bind(*args, **kwargs).arguments
        given, as_object = arguments.pop(next(iter(arguments))), arguments.pop("return_dict", True)
        try:
            if wants_gradients(vae, direction, [given, *arguments.values()]):
                raise UnknownVAEError("gradients are on. If you need none, call it under torch.no_grad()")
            if hook := getattr(vae, "_hf_hook", None):
                hook.pre_forward(vae)  # As diffusers does. It moves the model that ran before off the GPU.
            device = choose_device(execution_device(vae))
            engine = self._engine(direction, arguments, device)
            engine.check_shape(given)
        except InputError as reason:
            warn_once(f"diffusers does this {self._verb} itself: {str(reason).removesuffix('.')}.")
            engine = None
        if engine is None:
            return self.__wrapped__(*args, **kwargs)

        dtype = self._dtype_of_results(device)
        if direction is DECODE:
            pixels = engine.decode(given, self._options, dtype)
            return DecoderOutput(sample=pixels) if as_object else (pixels,)
        mean = engine.mean(given, self._options, dtype)
        # A copy, since the caller may reuse its tensor before it asks for the variance.
        posterior = Posterior(
            mean, functools.partial(engine.log_variance, given.detach().clone(), self._options, dtype)
        )
        return AutoencoderKLOutput(latent_dist=posterior) if as_object else (posterior,)


def accelerate(
    vae: VAE,
    *,
    dtype: torch.dtype | None = None,
    vram_budget: int | None = None,
    route: str = "auto",
    algorithm: str = "auto",
) -> VAE:
    """Run a diffusers autoencoder's `decode` and `encode` on the engine, and return that same object.

    They return what they did before. Whatever the engine would not reproduce, such as a call that needs gradients,
    stays with diffusers, and a warning says why. `dtype` is what to compute in; the default is the VAE's own. The other
    options are those of `Autoencoder.decode`. `del vae.decode, vae.encode` undoes it.
    """
    if not isinstance(vae, torch.nn.Module) or not hasattr(vae, "decode"):
        hint = " Pass its .vae." if hasattr(vae, "vae") else ""
        raise InputError(f"accelerate takes one of diffusers' autoencoders, not a {type(vae).__name__}.{hint}")
    options = Options(route, vram_budget, 0, algorithm)
    options.check()
    choose_dtype(dtype, torch.device("cpu"))
    try:
        if torch.__version__ < OLDEST_TORCH:
            raise UnknownVAEError(f"accelerate needs torch {OLDEST_TORCH} or newer, and this is {torch.__version__}")
        class_of(vae)
    except UnknownVAEError as reason:
        warn(f"This {type(vae).__name__} is left as it was, because {reason}.")
        return vae
    for verb in (DECODE.verb, ENCODE.verb):
        if isinstance(vars(vae).get(verb), _Method | None):
            setattr(vae, verb, _Method(vae, verb, options, dtype))
        else:
            warn(f"Other code has replaced this VAE's {verb}, which is left as it was. Call accelerate first.")
    return vae
