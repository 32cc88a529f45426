"""Fast implicit conv3d VAE decoding, as a ComfyUI node pack and as a library."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from .errors import (
    BudgetError,
    DeadContextError,
    DecodeError,
    InputError,
    OutOfMemoryError,
    RouteError,
    TacitError,
    UnknownVAEError,
)

if TYPE_CHECKING:
    from .adapters.diffusers_vae.accelerate import accelerate
    from .kernels.conv3d.function import conv3d
    from .kernels.gemm.operations import linear, matmul
    from .kernels.safe_gemm.mode import safe_gemm
    from .kernels.safe_gemm.quantised import int_mm, scaled_mm
    from .nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
    from .vae.autoencoder import Autoencoder, Decoder, load_vae

WEB_DIRECTORY = "nodes/web"

__all__ = [
    "NODE_CLASS_MAPPINGS",
    "NODE_DISPLAY_NAME_MAPPINGS",
    "WEB_DIRECTORY",
    "Autoencoder",
    "BudgetError",
    "DeadContextError",
    "DecodeError",
    "Decoder",
    "InputError",
    "OutOfMemoryError",
    "RouteError",
    "TacitError",
    "UnknownVAEError",
    "accelerate",
    "conv3d",
    "int_mm",
    "linear",
    "load_vae",
    "matmul",
    "safe_gemm",
    "scaled_mm",
]

# These need torch. They are imported on first use, so that `tacit doctor` starts where torch does not.
_MODULE_OF = {
    "NODE_CLASS_MAPPINGS": ".nodes",
    "NODE_DISPLAY_NAME_MAPPINGS": ".nodes",
    "Autoencoder": ".vae.autoencoder",
    "Decoder": ".vae.autoencoder",
    "accelerate": ".adapters.diffusers_vae.accelerate",
    "conv3d": ".kernels.conv3d.function",
    "int_mm": ".kernels.safe_gemm.quantised",
    "linear": ".kernels.gemm.operations",
    "load_vae": ".vae.autoencoder",
    "matmul": ".kernels.gemm.operations",
    "safe_gemm": ".kernels.safe_gemm.mode",
    "scaled_mm": ".kernels.safe_gemm.quantised",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        value = getattr(importlib.import_module(_MODULE_OF[name], __name__), name)
    except AttributeError as error:  # `hasattr` and `from ... import` would take it for a missing name.
        raise ImportError(f"Cannot import {name}: {error}") from error
    # Kept, since looking it up again would cost more than a small product does.
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Inside ComfyUI the nodes are imported at once, so that any error reaches its log.
if "comfy" in sys.modules:
    importlib.import_module(".comfyui.warm_up", __name__).start_warm_up()
    importlib.import_module(".comfyui.safe_prompts", __name__).protect_if_asked()
    importlib.import_module(".comfyui.switch.install", __name__).install_switch()
