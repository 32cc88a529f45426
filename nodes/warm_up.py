"""Compiles Wan 2.1's kernels while ComfyUI starts, so that the first decode does not wait for them."""

import threading

from ..kernels.routes import open_route
from ..log import warn
from ..vae import wan21
from ..vae.devices import choose_device, choose_dtype
from . import host


def _warm_up() -> None:
    try:
        device, dtype = host.default_vae_placement()
        device = choose_device(device)
        open_route("auto", device, choose_dtype(dtype, device), wan21.describe().layers)
    except Exception as error:  # The first decode tries again, and reports to someone who is watching.
        warn(f"Could not compile the kernels ahead of time: {error}")


def start_warm_up() -> None:
    if host.is_running():
        threading.Thread(target=_warm_up, name="tacit-warm-up", daemon=True).start()
