"""A copy of a ComfyUI VAE whose every way of decoding and encoding goes through Tacit.

The copy's attributes are the original's, and a subclass changes what they look like from outside. So it stays right
when another node copies it again and gives that copy another device or patcher.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import OutOfMemoryError, RouteError, UnknownVAEError
from ..kernels.routes import first_ready
from ..log import warn, warn_once
from ..vae.autoencoder import Autoencoder
from ..vae.engine.memory import new_result
from ..vae.network.description import Description
from ..vae.network.direction import DECODE, ENCODE, Direction
from ..vae.options import Options
from ..vae.pixels import clips_in
from . import host
from .decoding import as_stock, as_the_host_reads, decode_with, decoder_for, too_large
from .encoding import encode_for_another_node, encoder_for, lenient_job, stock_notice
from .host_vae import autoencoder_of
from .own_modules import OwnModules, own_modules, untouched
from .room import host_stands_by, keep_to_spare_memory, unless_too_large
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
    if isinstance(decoder, Autoencoder):
        with _torchs_own_error(), unless_too_large(DECODE, host_stands_by(vae, decoder.description)):
            job = decoder.job(as_the_host_reads(latent, decoder.description), options, unit_range=False)
            keep_to_spare_memory(job)
            if (buffer := kwargs.get("output_buffer")) is None:
                # A network that writes its frames as it goes, as LTX's does, keeps them off the card.
                is_chunked = getattr(vae.first_stage_model, "comfy_has_chunked_io", False)
                device = host.intermediate_device() if is_chunked else latent.device
                buffer = new_result(job.shape, latent.dtype, device, job.pinned_bytes).movedim(-1, 1)
            job.fill(buffer.movedim(1, -1), lambda *_: host.raise_if_cancelled())
            return buffer[:, :, 0] if decoder.description.images_only else buffer
        decoder = too_large(vae, decoder.description, options.route)
    with decoder.decoding(warn_once):  # Such nodes call it for each tile.
        return vae.first_stage_model.decode(latent, *args, **kwargs)


def _fits_as_it_is(pixels: Any, encoder: Description) -> bool:
    """A gain is the VAE's work, and not its network's."""
    if not isinstance(pixels, torch.Tensor) or pixels.ndim != 5 - encoder.images_only or encoder.latent_gain != 1:
        return False
    return pixels.shape[1] == encoder.image_channels and not any(side % encoder.scale for side in pixels.shape[-2:])


def _encode_as_network(
    by_host: Callable[..., torch.Tensor], vae: host.VAE, options: Options, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Stands in for `first_stage_model.encode`: (B, C, F, H, W) in -1..1, with nothing cropped or padded.

    `by_host` is the method that it stood in for. A node may since have replaced that with a wrapper around this.
    """
    encoder = encoder_for(vae, *args[:1])
    if not isinstance(encoder, str):
        if len(args) == 1 and kwargs.keys() <= {"device"} and _fits_as_it_is(args[0], encoder.description):
            clips, device = args[0].movedim(1, -1), torch.device(kwargs.get("device") or args[0].device)
            with _torchs_own_error():
                job = lenient_job(encoder, clips_in(clips if clips.ndim == 5 else clips[None]), options, False)
                keep_to_spare_memory(job)
                return job.latent(device, clips.dtype, lambda *_: host.raise_if_cancelled())
        encoder = "its caller gives a shape or options that the engine does not take"
    warn_once(stock_notice(encoder))
    return by_host(*args, **kwargs)


@contextlib.contextmanager
def _torchs_own_error() -> Iterator[None]:
    """Those who call a network recover from no other."""
    try:
        yield
    except OutOfMemoryError as error:
        raise torch.cuda.OutOfMemoryError(str(error)) from None


def _memory_used(
    direction: Direction, vae: host.VAE, options: Options, shape: Sequence[int], dtype: torch.dtype
) -> float:
    try:
        return autoencoder_of(vae, direction).peak_bytes(shape, options)
    except (UnknownVAEError, RouteError):
        return getattr(vae, f"memory_used_{direction.verb}")(shape, dtype)


def _shadow(name: str, view: Callable[[Any], Any]) -> property:
    """An attribute that is stored as usual, but reads as `view(self)`. Storing that back stores what it stands for."""
    return property(view, lambda self, value: vars(self).update({name: _behind(value)}))


def _behind(value: Any) -> Any:
    # Another node's own method on a copy of the network has to stay.
    is_ours = isinstance(value, _LateCall) or all(
        isinstance(getattr(value, verb, None), _LateCall) for verb in ("decode", "encode")
    )
    return value.tacit_original if is_ours else value


@dataclass(frozen=True, eq=False)
class _LateCall:
    """Calls `function` with the VAE as it is by then, since a node may keep this and then swap the VAE's patcher."""

    function: Callable[..., Any]
    vae: "_Accelerated"
    attribute: str
    tacit_original: Any
    """What that attribute held when it was read."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stock = self.vae.without_tacit()
        setattr(stock, self.attribute, self.tacit_original)
        return self.function(stock, self.vae.tacit_options, *args, **kwargs)


@functools.cache
def _network_class(stock_class: type[torch.nn.Module]) -> type:
    """Other nodes change a network's settings, such as its tiling, and it is the original that runs."""

    def set_on_both(network: torch.nn.Module, name: str, value: Any) -> None:
        stock_class.__setattr__(network, name, value)
        if name == "decode":
            warn_once("Another node has replaced an accelerated VAE's decode, in vain. Put it before Accelerate VAE.")
        else:
            setattr(network.tacit_original, name, value)

    return type(stock_class.__name__, (stock_class,), {"__setattr__": set_on_both})


class _Accelerated:
    """Comes before the VAE's own class."""

    tacit_options: Options
    stock_class: type

    def without_tacit(self) -> host.VAE:
        return _with_class(self, class_keeping_guard(self, self.stock_class))

    def _unwrapped(self, verb: str) -> host.VAE:
        """Another node's wrappers around these methods have run already, and would call them again without end."""
        stock = self.without_tacit()
        for name in (verb, f"{verb}_tiled"):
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
        stock, options = self._unwrapped("decode"), self.tacit_options
        decoder = _decoder_for_call(stock, options.route, latent, has_options)
        return decode_with(decoder, stock, latent, options, lambda: getattr(stock, method)(latent, *args, **kwargs))

    def encode(self, pixel_samples: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        stock = self._unwrapped("encode")
        by_host = functools.partial(stock.encode, pixel_samples, *args, **kwargs)
        if args or kwargs:
            warn_once(stock_notice("its caller gives options that the engine does not take"))
            return by_host()
        return encode_for_another_node(stock, pixel_samples, self.tacit_options, by_host)

    def encode_tiled(self, pixel_samples: Any, *tiling: Any, **named_tiling: Any) -> torch.Tensor:
        """The engine chooses its own tiles, which need no blending."""
        stock = self._unwrapped("encode")
        return encode_for_another_node(
            stock, pixel_samples, self.tacit_options, lambda: stock.encode_tiled(pixel_samples, *tiling, **named_tiling)
        )

    def _network(self) -> torch.nn.Module:
        original = self.without_tacit().first_stage_model
        # A shallow copy shares every layer and weight, so the host's loading works as before.
        network: torch.nn.Module = _with_class(original, _network_class(original.__class__))
        encode = functools.partial(_encode_as_network, getattr(original, "encode", original.forward))
        vars(network).update(
            decode=_LateCall(_decode_as_network, self, "first_stage_model", original),
            encode=_LateCall(encode, self, "first_stage_model", original),
            tacit_original=original,
        )
        return network

    def _estimator(self, direction: Direction) -> Callable[..., float]:
        name = f"memory_used_{direction.verb}"
        return _LateCall(functools.partial(_memory_used, direction), self, name, getattr(self.without_tacit(), name))

    def _clone(self, *args: Any, **kwargs: Any) -> host.VAE:
        """The host's own would make a plain VAE, with our stand-in network and our low estimates."""
        return _with_options(_with_class(self, self.stock_class).clone(*args, **kwargs), self.tacit_options)

    first_stage_model = _shadow("first_stage_model", _network)
    memory_used_decode = _shadow("memory_used_decode", lambda self: self._estimator(DECODE))
    memory_used_encode = _shadow("memory_used_encode", lambda self: self._estimator(ENCODE))


@functools.cache
def _accelerated_class(stock_class: type) -> type:
    # Other packs tell a newer host by this method.
    cloning = {"clone": _Accelerated._clone} if hasattr(stock_class, "clone") else {}
    members = {"stock_class": stock_class, **cloning}
    return type(f"Accelerated{stock_class.__name__}", (_Accelerated, stock_class), members)


def _with_options(stock: host.VAE, options: Options) -> host.VAE:
    twin = _with_class(stock, _accelerated_class(stock.__class__))
    twin.tacit_options = options
    return twin


def _check_options(vae: host.VAE, decoder: Autoencoder | OwnModules, options: Options) -> None:
    """A forced route that cannot serve should fail now, not after minutes of sampling. So should a hopeless budget."""
    if isinstance(decoder, Autoencoder):
        decoder.check_options(options._replace(budget=None) if host_stands_by(vae, decoder.description) else options)
    elif options.route != "auto" and hasattr(vae, "vae_dtype"):
        first_ready(options.route, torch.device(vae.device), vae.vae_dtype, lambda _: None)


def accelerated(vae: host.VAE, options: Options) -> host.VAE:
    """The accelerated copy, or `vae` itself if it has to run the stock way in both directions."""
    stock = as_stock(vae)
    decoder = decoder_for(stock, options.route)
    if isinstance(decoder, OwnModules):
        if "decode" in vars(stock):  # Another node's wrapper, which would hide the copy's method.
            decoder = untouched(decoder.reason, options.route)
        if decoder.is_stock:
            warn(decoder.stock_notice)
            if isinstance(encoder_for(stock), str):
                return stock
    _check_options(stock, decoder, options)
    return _with_options(stock, options._replace(budget_widget="Accelerate VAE's vram_budget"))
