"""A copy of a ComfyUI VAE whose every way of decoding goes through Tacit.

The copy's attributes are the original's, and a subclass changes what they look like from outside. So it stays right
when another node copies it again and gives that copy another device or patcher.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import OutOfMemoryError, UnknownVAEError
from ..kernels.routes import first_ready
from ..log import warn, warn_once
from ..vae.autoencoder import Autoencoder
from ..vae.engine.memory import new_result
from ..vae.options import Options
from . import host
from .decoding import as_stock, decode_with, decoder_for
from .host_vae import autoencoder_of
from .own_modules import OwnModules, own_modules, untouched
from .safe_clones import class_keeping_guard


def _with_class(original: Any, cls: type) -> Any:
    twin: Any = object.__new__(cls)
    twin.__dict__.update(vars(original))
    return twin


def _decoder_for_call(vae: host.VAE, route: str, latent: Any, has_more_arguments: bool) -> Autoencoder | OwnModules:
    if torch.is_grad_enabled() and getattr(latent, "requires_grad", False):
        return OwnModules("its caller asks for gradients", "torch")
    decoder = decoder_for(vae, route)
    if has_more_arguments and isinstance(decoder, Autoencoder):
        return own_modules(vae, "its caller gives options that the engine does not take", route)
    return decoder


def _decode_as_network(
    vae: host.VAE, options: Options, latent: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Stands in for `first_stage_model.decode`, which other packs' nodes call: (B, C, F, H, W) in about -1..1."""
    decoder = _decoder_for_call(vae, options.route, latent, bool(args or kwargs.keys() - {"output_buffer"}))
    if isinstance(decoder, OwnModules):
        with decoder.decoding(warn_once):  # Such nodes call it for each tile.
            return vae.first_stage_model.decode(latent, *args, **kwargs)
    job = decoder.job(latent, options, unit_range=False)
    try:
        if (buffer := kwargs.get("output_buffer")) is None:
            # A network that writes its frames as it goes, as LTX's does, keeps them off the card.
            is_chunked = getattr(vae.first_stage_model, "comfy_has_chunked_io", False)
            device = host.intermediate_device() if is_chunked else latent.device
            buffer = new_result(job.shape, latent.dtype, device).movedim(-1, 1)
        job.fill(buffer.movedim(1, -1), lambda *_: host.raise_if_cancelled())
        return buffer
    except OutOfMemoryError as error:
        # Callers at this level recover from torch's own error only.
        raise torch.cuda.OutOfMemoryError(str(error)) from None


def _memory_used_decode(vae: host.VAE, options: Options, shape: Sequence[int], dtype: torch.dtype) -> float:
    try:
        autoencoder = autoencoder_of(vae)
    except UnknownVAEError:
        return vae.memory_used_decode(shape, dtype)
    return autoencoder.decode_bytes(shape, options)


def _shadow(name: str, view: Callable[[Any], Any]) -> property:
    """An attribute that is stored as usual, but reads as `view(self)`."""
    return property(view, lambda self, value: vars(self).update({name: value}))


@functools.cache
def _network_class(stock_class: type[torch.nn.Module]) -> type:
    """Other nodes change a network's settings, such as its tiling, and it is the original that decodes."""

    def set_on_both(network: torch.nn.Module, name: str, value: Any) -> None:
        stock_class.__setattr__(network, name, value)
        if name != "decode":
            setattr(network.tacit_original, name, value)
        else:
            warn_once("Another node has replaced an accelerated VAE's decode, in vain. Put it before Accelerate VAE.")

    return type(stock_class.__name__, (stock_class,), {"__setattr__": set_on_both})


class _Accelerated:
    """Comes before the VAE's own class."""

    tacit_options: Options
    stock_class: type

    def without_tacit(self) -> host.VAE:
        return _with_class(self, class_keeping_guard(self, self.stock_class))

    def _unwrapped(self) -> host.VAE:
        """Another node's wrappers around these methods have run already, and would call them again without end."""
        stock = self.without_tacit()
        for name in ("decode", "decode_tiled"):
            stock.__dict__.pop(name, None)
        return stock

    def decode(self, samples_in: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        # The host's own default for its options is an empty dict.
        has_options = any(
            value if isinstance(value, dict) else value is not None for value in (*args, *kwargs.values())
        )
        return self._decode("decode", has_options, samples_in, *args, **kwargs)

    def decode_tiled(self, samples: Any, *tiling: Any, **named_tiling: Any) -> torch.Tensor:
        """The engine chooses its own tiles, which need no blending."""
        return self._decode("decode_tiled", False, samples, *tiling, **named_tiling)

    def _decode(self, method: str, has_options: bool, latent: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        stock, options = self._unwrapped(), self.tacit_options
        decoder = _decoder_for_call(stock, options.route, latent, has_options)
        return decode_with(decoder, stock, latent, options, lambda: getattr(stock, method)(latent, *args, **kwargs))

    def _network(self) -> torch.nn.Module:
        stock = self.without_tacit()
        original = stock.first_stage_model
        # A shallow copy shares every layer and weight, so encoding and the host's loading work as before.
        network: torch.nn.Module = _with_class(original, _network_class(original.__class__))
        decode = functools.partial(_decode_as_network, stock, self.tacit_options)
        vars(network).update(decode=decode, tacit_original=original)
        return network

    def _estimator(self) -> Callable[..., float]:
        return functools.partial(_memory_used_decode, self.without_tacit(), self.tacit_options)

    first_stage_model = _shadow("first_stage_model", _network)
    memory_used_decode = _shadow("memory_used_decode", _estimator)


@functools.cache
def _accelerated_class(stock_class: type) -> type:
    return type(f"Accelerated{stock_class.__name__}", (_Accelerated, stock_class), {"stock_class": stock_class})


def _check_options(vae: host.VAE, decoder: Autoencoder | OwnModules, options: Options) -> None:
    """A forced route that cannot serve should fail now, not after minutes of sampling. So should a hopeless budget."""
    if isinstance(decoder, Autoencoder):
        decoder.check_options(options)
    elif options.route != "auto" and hasattr(vae, "vae_dtype"):
        first_ready(options.route, torch.device(vae.device), vae.vae_dtype, lambda _: None)


def accelerated(vae: host.VAE, options: Options) -> host.VAE:
    """The accelerated copy, or `vae` itself if it has to decode the stock way."""
    stock = as_stock(vae)
    decoder = decoder_for(stock, options.route)
    if isinstance(decoder, OwnModules):
        if "decode" in vars(stock):  # Another node's wrapper, which would hide the copy's method.
            decoder = untouched(decoder.reason, options.route)
        if decoder.is_stock:
            warn(decoder.stock_notice)
            return stock
    _check_options(stock, decoder, options)
    twin = _with_class(stock, _accelerated_class(stock.__class__))
    twin.tacit_options = options
    return twin
