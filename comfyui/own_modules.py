"""Decoding without the engine: a VAE's own modules run, and their conv3d calls go to the kernels where that helps."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ..errors import RouteError
from ..kernels.conv3d.mode import Conv3dMode
from ..log import warn
from . import host


class OwnModules(NamedTuple):
    reason: str
    """Why the engine does not run this VAE. It completes "... because"."""
    route: str
    """For its conv3d calls. On `torch` they are not even looked at."""

    @property
    def is_stock(self) -> bool:
        return self.route == "torch"

    @property
    def stock_notice(self) -> str:
        return f"This VAE decodes the stock way, because {self.reason}."

    @contextlib.contextmanager
    def decoding(self, say: Callable[[str], None] = warn) -> Iterator[None]:
        """Around one decode, of which it says one line."""
        if self.is_stock:
            say(self.stock_notice)
            yield
            return
        with Conv3dMode(self.route) as mode:
            yield
        counts = ", ".join(f"{count} on route {name}" for name, count in sorted(mode.calls_by_route.items()))
        say(f"This VAE decoded with its own modules, because {self.reason}. Its conv3d calls: {counts or 'none'}.")


def untouched(reason: str, route: str) -> OwnModules:
    if route not in ("auto", "torch"):
        raise RouteError(f"Route {route} cannot decode this VAE, because {reason}. Use route auto.") from None
    return OwnModules(reason, "torch")


def own_modules(vae: host.VAE, reason: str, route: str) -> OwnModules:
    network = getattr(vae, "first_stage_model", None)
    named = dict(network.named_modules()) if isinstance(network, torch.nn.Module) else {}
    modules = list(named.values())
    if not any(map(_convolves_in_3d, modules)):
        return untouched(reason, route)
    # Looking at every call would slow a transformer down by a fifth.
    decoding = (module for name, module in named.items() if name.partition(".")[0] != "encoder")
    if route == "auto" and not any(_convolves_in_3d(module) and not _is_pointwise(module) for module in decoding):
        return untouched(reason, route)
    # Under a mode torch would compile it all over again, and its calls would still be out of reach.
    if any(map(_is_compiled, modules)):
        return untouched("another node has compiled its network", route)
    return OwnModules(reason, route)


def _convolves_in_3d(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Conv3d) or any(weight.ndim == 5 for weight in module.parameters(recurse=False))


def _is_pointwise(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Conv3d) and max(module.kernel_size) == 1


def _is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None
