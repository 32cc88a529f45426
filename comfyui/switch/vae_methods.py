"""Wraps the methods of ComfyUI's VAE class, so that it does not matter which node loaded a VAE or passed it on."""

import copy
import functools
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from ...log import warn_once
from ...vae.options import Options
from .. import accelerated_vae, decoding, encoding, host

_METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")
_DECIDING_MODULES = {module.__name__ for module in (accelerated_vae, decoding, encoding)}


def _comes_from_tacit() -> bool:
    """Where a node of ours falls back on the stock way, or is told to take it, that stands."""
    return any(
        frame.f_globals.get("__name__") in _DECIDING_MODULES for frame, _ in traceback.walk_stack(sys._getframe())
    )


class VAEMethods:
    def __init__(self, vae_class: type, is_on: bool) -> None:
        self.is_on, self._vae_class = is_on, vae_class
        self._left_alone: weakref.WeakSet[host.VAE] = weakref.WeakSet()
        # For good, and not only while it is on: subclasses, such as Safe GEMM's, keep the methods that they found.
        for name in _METHODS:
            setattr(vae_class, name, self._wrapped(name, getattr(vae_class, name)))

    def start_prompt(self, is_on: bool) -> None:
        self.is_on = is_on
        self._left_alone.clear()

    def _wrapped(self, name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        is_hosts_own = getattr(stock, "__globals__", {}).get("__name__") == self._vae_class.__module__

        @functools.wraps(stock)
        def method(vae: host.VAE, /, *args: Any, **kwargs: Any) -> Any:
            if self.is_on and vae not in self._left_alone and not _comes_from_tacit():
                # The engine would skip a wrapper below this one, and a fallback would run one above it twice.
                if not (
                    is_hosts_own and getattr(self._vae_class, name) is method and host.is_stock_vae(_bare(vae), name)
                ):
                    warn_once(f"Another pack has changed a VAE's {name}, so the switch leaves that to it.")
                elif (twin := self._accelerated(vae)) is not None:
                    return getattr(twin, name)(*args, **kwargs)
            return stock(vae, *args, **kwargs)

        return method

    def _accelerated(self, vae: host.VAE) -> host.VAE | None:
        bare = _bare(vae)
        if (twin := accelerated_vae.accelerated(bare, Options())) is bare:
            self._left_alone.add(vae)  # It has said why, and an upscaler would make it say so for every tile.
            return None
        return twin


def _bare(vae: host.VAE) -> host.VAE:
    """Without other nodes' wrappers on this one object, which have run by the time the class's method does."""
    bare = copy.copy(vae)
    for name in _METHODS:
        vars(bare).pop(name, None)
    return bare
