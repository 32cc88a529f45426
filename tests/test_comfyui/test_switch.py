"""The switch's wrappers of ComfyUI's VAE class. test_server.py moves it in a real server."""

import copy
import functools

import pytest
import torch

from comfyui_tacit.comfyui import decoding
from comfyui_tacit.comfyui.safe_clones import _safe_class, safe_vae
from comfyui_tacit.comfyui.switch.install import install_switch
from comfyui_tacit.comfyui.switch.vae_methods import _METHODS
from comfyui_tacit.vae.options import Options

from support.checks import tacit_warnings
from support.models import latent_of

LATENT, PIXELS = latent_of(2, 2, 3), torch.rand(5, 16, 24, 3, generator=torch.Generator().manual_seed(0))
ARGUMENTS = {"decode": LATENT, "decode_tiled": LATENT, "encode": PIXELS, "encode_tiled": PIXELS}


@pytest.fixture
def install(comfyui, monkeypatch):
    """Installs the switch as loading the pack does, until the test ends."""
    from comfy.sd import VAE

    for name in _METHODS:
        monkeypatch.setattr(VAE, name, getattr(VAE, name))
    _safe_class.cache_clear()

    def run(value="1"):
        monkeypatch.setenv("TACIT_ACCELERATE", value)
        install_switch()
        return VAE.tacit_switch

    with torch.inference_mode():
        yield run
    del VAE.tacit_switch
    _safe_class.cache_clear()


@pytest.mark.parametrize("method", _METHODS)
def test_on_runs_the_engine_and_off_is_stock_again(install, host_vae, engine_calls, method):
    stock = getattr(host_vae, method.removesuffix("_tiled"))(ARGUMENTS[method])
    switch = install()
    torch.testing.assert_close(getattr(host_vae, method)(ARGUMENTS[method]), stock, atol=1e-4, rtol=0)
    assert engine_calls
    engine_calls.clear()
    switch.start_prompt(is_on=False)
    assert torch.equal(getattr(host_vae, method.removesuffix("_tiled"))(ARGUMENTS[method]), stock)
    assert not engine_calls


@pytest.mark.parametrize(("value", "is_on", "warnings"), [("", False, 0), ("1 ", True, 0), ("maybe", False, 1)])
def test_the_variable(install, caplog, value, is_on, warnings):
    assert (install(value).is_on, len(tacit_warnings(caplog))) == (is_on, warnings)


def test_a_vae_under_safe_gemm_or_another_nodes_wrapper_gains_too(install, host_vae, engine_calls):
    install()
    wrapped = copy.copy(host_vae)
    wrapped.decode = lambda latent, inner=wrapped.decode: inner(latent) + 1
    frames = safe_vae(host_vae, "auto").decode(LATENT)
    calls = len(engine_calls)
    assert torch.equal(wrapped.decode(LATENT), frames + 1)
    assert len(engine_calls) == 2 * calls > 0


@pytest.mark.parametrize("where", ["subclass", "class, before", "class, after"])
def test_another_packs_decode_runs_once(install, host_vae, engine_calls, caplog, where):
    expected, owner = host_vae.decode(LATENT) + 1, type(host_vae)
    if where != "class, before":
        install()
    if where == "subclass":
        owner = host_vae.__class__ = type("Other", (owner,), {})
    owner.decode = functools.wraps(inner := owner.decode)(lambda vae, latent: inner(vae, latent) + 1)
    install()
    assert torch.equal(host_vae.decode(LATENT), expected)
    assert not engine_calls
    assert "Another pack has changed a VAE's decode" in tacit_warnings(caplog)[0]


def test_a_vae_that_stays_stock_says_so_once_in_a_prompt(install, unknown_vae, caplog):
    latent = latent_of(1, 2, 2, channels=4)[:, :, 0]
    stock = unknown_vae.decode(latent)
    install()
    assert all(torch.equal(unknown_vae.decode(latent), stock) for _ in range(3))
    assert len(tacit_warnings(caplog)) == 1


def test_a_node_of_ours_that_is_told_to_go_the_stock_way_does(install, host_vae, caplog):
    host_vae.first_stage_model.decoder.register_forward_hook(lambda *_: None)  # The engine no longer runs it.
    install()
    decoding.decode(host_vae, LATENT, Options(route="torch"))
    [line] = tacit_warnings(caplog)
    assert "decodes the stock way" in line
