"""A copy of a ComfyUI VAE whose every way of decoding goes through the engine.

The copy's attributes are the original's, and a subclass changes what they look like from outside. So it stays right
when another node copies it again and gives that copy another device or patcher.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import OutOfMemoryError, UnknownVAEError
from ..kernels.routes import open_route
from ..vae.budget import check_budget
from ..vae.job import Job
from ..vae.plan import planner_for
from . import host
from .decoding import as_stock, decode, model_or_none
from .host_model import model_of


def _with_class(vae: host.VAE, cls: type) -> host.VAE:
    twin: host.VAE = object.__new__(cls)
    twin.__dict__.update(vars(vae))
    return twin


def _needs_stock(latent: Any, options: Any) -> bool:
    """The engine takes no options and computes no gradients."""
    return bool(options) or (torch.is_grad_enabled() and getattr(latent, "requires_grad", False))


def _decode_as_network(
    vae: host.VAE, route: str, budget: int | None, latent: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Stands in for `first_stage_model.decode`, which other packs' nodes call: (B, C, F, H, W) in about -1..1."""
    model = None if _needs_stock(latent, args or kwargs) else model_or_none(vae, route)
    if model is None:
        return vae.first_stage_model.decode(latent, *args, **kwargs)
    job = Job(model, latent, route, budget, unit_range=False)
    try:
        return job.collect(latent.device, latent.dtype, lambda *_: host.raise_if_cancelled()).movedim(-1, 1)
    except OutOfMemoryError as error:
        # Callers at this level recover from torch's own error only.
        raise torch.cuda.OutOfMemoryError(str(error)) from None


def _memory_used_decode(
    vae: host.VAE, route_name: str, budget: int | None, shape: Sequence[int], dtype: torch.dtype
) -> float:
    try:
        model = model_of(vae)
    except UnknownVAEError:
        return vae.memory_used_decode(shape, dtype)
    route = open_route(route_name, model.device, model.dtype, model.description.layers)
    frames = shape[2] if len(shape) == 5 else 1
    planner = planner_for(model.description, (frames, shape[-2], shape[-1]), route)
    return planner.plan(budget or math.inf).peak_bytes


def _shadow(name: str, view: Callable[[Any], Any]) -> property:
    """An attribute that is stored as usual, but reads as `view(self)`."""
    return property(view, lambda self, value: vars(self).update({name: value}))


class _Accelerated:
    """Comes before the VAE's own class."""

    tacit_route: str
    tacit_budget: int | None
    stock_class: type

    def without_tacit(self) -> host.VAE:
        return _with_class(self, self.stock_class)

    def _unwrapped(self) -> host.VAE:
        """Another node's wrappers around these methods have run already, and would call them again without end."""
        stock = self.without_tacit()
        for name in ("decode", "decode_tiled"):
            stock.__dict__.pop(name, None)
        return stock

    def decode(self, samples_in: Any, vae_options: dict[str, Any] | None = None) -> torch.Tensor:
        if _needs_stock(samples_in, vae_options):
            return self._unwrapped().decode(samples_in, vae_options or {})
        return decode(self._unwrapped(), samples_in, self.tacit_route, self.tacit_budget)

    def decode_tiled(self, samples: Any, *tiling: Any, **named_tiling: Any) -> torch.Tensor:
        """The engine chooses its own tiles, which need no blending."""
        stock = self._unwrapped()
        if _needs_stock(samples, None) or model_or_none(stock, self.tacit_route) is None:
            return stock.decode_tiled(samples, *tiling, **named_tiling)
        return decode(stock, samples, self.tacit_route, self.tacit_budget)

    def _network(self) -> torch.nn.Module:
        stock = self.without_tacit()
        # A shallow copy shares every layer and weight, so encoding and the host's loading work as before.
        network = copy.copy(stock.first_stage_model)
        network.decode = functools.partial(_decode_as_network, stock, self.tacit_route, self.tacit_budget)
        return network

    def _estimator(self) -> Callable[..., float]:
        return functools.partial(_memory_used_decode, self.without_tacit(), self.tacit_route, self.tacit_budget)

    first_stage_model = _shadow("first_stage_model", _network)
    memory_used_decode = _shadow("memory_used_decode", _estimator)


@functools.cache
def _accelerated_class(stock_class: type) -> type:
    return type(f"Accelerated{stock_class.__name__}", (_Accelerated, stock_class), {"stock_class": stock_class})


def accelerated(vae: host.VAE, route: str, budget: int | None) -> host.VAE:
    """The accelerated copy, or `vae` itself if it has to decode the stock way."""
    stock = as_stock(vae)
    model = model_or_none(stock, route)
    if model is None:
        return stock
    # A forced route that cannot serve should fail now, not after minutes of sampling. So should a hopeless budget.
    ready = open_route(route, model.device, model.dtype, model.description.layers)
    check_budget(budget, planner_for(model.description, (1, 1, 1), ready), f"any {model.description.family} latent")
    twin = _with_class(stock, _accelerated_class(stock.__class__))
    twin.tacit_route, twin.tacit_budget = route, budget
    return twin
