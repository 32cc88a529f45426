"""What ComfyUI's start compiles is all that Wan 2.1's first decode needs."""

import pytest

from comfyui_tacit.comfyui import warm_up
from comfyui_tacit.kernels.conv import kernel_route
from comfyui_tacit.kernels.routes import KERNEL_ROUTES
from comfyui_tacit.kernels.runtime.card import Card
from comfyui_tacit.vae.families import wan21
from comfyui_tacit.vae.network.stills import for_stills
from comfyui_tacit.vae.planner.program import fastest_program

from support.emulator import RTX_4090
from support.routes import BF16, GPU


@pytest.mark.parametrize("description", [wan21.describe(), for_stills(wan21.describe())], ids=["clip", "still"])
@pytest.mark.parametrize(("name", "card"), [("sm80", RTX_4090), ("sm90", Card("H100", (9, 0), 132))])
def test_it_compiles_every_kernel_of(description, name, card, monkeypatch):
    route, compiled = KERNEL_ROUTES[name](card, GPU, BF16), set()
    monkeypatch.setattr(kernel_route, "load_all", lambda variants, _: compiled.update(variants))
    warm_up._compile_wan21(route)
    assert route.variants_for(fastest_program(description, route, lambda _: True).all_methods) <= compiled
