"""Compiles the likeliest kernels while ComfyUI starts, so that their first use does not wait for them."""

import functools
import threading

import torch

from ..kernels.conv.kernel_route import KernelRoute
from ..kernels.gemm.routes import GEMM_ROUTES, trusted_gemm
from ..kernels.routes import first_ready
from ..kernels.runtime.fallback import first_working
from ..log import warn
from ..vae.devices import choose_device, choose_dtype
from ..vae.families import wan21
from ..vae.network.stills import for_stills
from ..vae.planner.program import fastest_program
from . import host


def _warm_up_gemm(device: torch.device) -> None:
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        # The router says why a route cannot run, if it ever needs that route.
        first_working(GEMM_ROUTES, functools.partial(trusted_gemm, device=device, dtype=dtype))


def _compile_wan21(route: KernelRoute) -> None:
    for description in (wan21.describe(), for_stills(wan21.describe())):
        program = fastest_program(description, route, is_bounded=lambda _: True)
        route.prepare_methods(program.all_methods, program.attentions.values())


def _warm_up() -> None:
    try:
        device, dtype = host.default_vae_placement()
        device = choose_device(device)
        first_ready("auto", device, choose_dtype(dtype, device), _compile_wan21)
        _warm_up_gemm(choose_device(host.compute_device()))
    except Exception as error:  # The first decode tries again, and reports to someone who is watching.
        warn(f"Could not compile the kernels ahead of time: {error}")


def start_warm_up() -> None:
    if host.is_running():
        threading.Thread(target=_warm_up, name="tacit-warm-up", daemon=True).start()
