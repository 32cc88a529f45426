"""TacitAccelerateVAE, with ComfyUI's real VAE class and stock decode nodes."""

import copy
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from comfyui_tacit import NODE_CLASS_MAPPINGS
from comfyui_tacit.benchmarks.harness.rivals import comfyui_vae
from comfyui_tacit.comfyui import decoding
from comfyui_tacit.comfyui.vae_options import inheriting
from comfyui_tacit.errors import InputError, RouteError
from comfyui_tacit.vae.options import Options

from support.checks import assert_same_pixels, tacit_warnings
from support.models import CPU, latent_of, whole_wan21

Node = NODE_CLASS_MAPPINGS["TacitAccelerateVAE"]
LATENT = latent_of(3, 10, 12)


def run(vae, **options):
    [result] = getattr(Node(), Node.FUNCTION)(vae=vae, **options)
    return result


def stock_node(vae):
    import nodes

    return nodes.VAEDecode().decode(vae, {"samples": LATENT})[0]


def stock_tiled_node(vae):
    import nodes

    return nodes.VAEDecodeTiled().decode(vae, {"samples": LATENT}, tile_size=64, overlap=16)[0]


def network_itself(vae):
    return vae.first_stage_model.decode(LATENT)


def tacit_node(vae, **options):
    return NODE_CLASS_MAPPINGS["TacitVAEDecode"]().decode({"samples": LATENT}, vae, **options)[0]


def test_saved_workflows_rely_on_these_names_and_their_order():
    inputs = Node.INPUT_TYPES()
    assert list(inputs["required"]) == ["vae"]
    assert list(inputs["optional"]) == ["route", "vram_budget", "decoder_seed", "algorithm"]
    assert Node.RETURN_TYPES == ("VAE",)


@pytest.mark.parametrize("decode", [stock_node, network_itself])
@torch.inference_mode()
def test_every_way_of_decoding_uses_the_engine_and_the_input_never_does(host_vae, engine_calls, decode):
    images = decode(run(host_vae))
    assert engine_calls
    engine_calls.clear()
    assert_same_pixels(images, decode(host_vae))
    assert not engine_calls


@torch.inference_mode()
def test_the_stock_tiled_node_becomes_exact(host_vae):
    expected = stock_node(host_vae)
    assert not torch.allclose(stock_tiled_node(host_vae), expected, atol=0.01)
    assert_same_pixels(stock_tiled_node(run(host_vae)), expected)


@pytest.mark.parametrize("decode", [stock_node, stock_tiled_node, tacit_node, network_itself])
@torch.inference_mode()
def test_its_budget_holds_in_every_decode_node(host_vae, caplog, decode):
    with caplog.at_level("INFO"):
        decode(run(host_vae, vram_budget=0.005))
    assert "exact tiles" in caplog.text


@pytest.mark.parametrize("decode", [stock_node, stock_tiled_node, tacit_node, network_itself])
@torch.inference_mode()
def test_its_seed_and_algorithm_hold_in_every_decode_node(host_vae, job_seeds, job_algorithms, decode):
    decode(run(host_vae, decoder_seed=7, algorithm="winograd"))
    assert (job_seeds, job_algorithms) == ([7], ["winograd"])


@torch.inference_mode()
def test_a_decode_nodes_own_seed_and_algorithm_come_first(host_vae, job_seeds, job_algorithms):
    tacit_node(run(host_vae, decoder_seed=7), decoder_seed=8, algorithm="winograd")
    assert (job_seeds, job_algorithms) == ([8], ["winograd"])


@torch.inference_mode()
def test_a_tiled_decode_recognises_the_vae_once(host_vae, monkeypatch):
    accelerated, recognising = run(host_vae), Mock(wraps=decoding.autoencoder_of)
    monkeypatch.setattr(decoding, "autoencoder_of", recognising)
    stock_tiled_node(accelerated)
    recognising.assert_called_once()


def test_a_hopeless_budget_fails_here_and_not_after_sampling(host_vae):
    with pytest.raises(InputError, match=r"any Wan 2\.1 latent needs at least"):
        run(host_vae, vram_budget=0.0001)


@torch.inference_mode()
def test_copies_and_repeats_decode_alike(host_vae, caplog):
    expected, accelerated = tacit_node(host_vae), run(host_vae)
    assert isinstance(accelerated, type(host_vae))
    assert torch.equal(tacit_node(accelerated), expected)
    assert torch.equal(stock_node(run(accelerated)), expected)
    assert torch.equal(stock_node(copy.copy(accelerated)), expected)
    assert not tacit_warnings(caplog)


@pytest.mark.parametrize("decode", [stock_node, tacit_node])
@torch.inference_mode()
def test_another_node_can_wrap_the_copys_decode(host_vae, decode):
    accelerated = run(host_vae)
    inner = accelerated.decode
    accelerated.decode = lambda latent: 1 - inner(latent)
    assert torch.equal(decode(accelerated), 1 - tacit_node(host_vae))


@torch.inference_mode()
def test_encode_keeps_working(host_vae):
    pixels = torch.rand(5, 16, 24, 3, generator=torch.Generator().manual_seed(0))
    latent = run(host_vae).encode(pixels)
    assert latent.shape == (1, 16, 2, 2, 3)
    assert_same_pixels(latent, host_vae.encode(pixels), tolerance=1e-5)


@torch.inference_mode()
def test_the_network_can_encode_what_it_decoded_in_bf16(comfyui):
    network = run(comfyui_vae(whole_wan21(), CPU, torch.bfloat16)).first_stage_model
    latent = latent_of(1, 2, 3).bfloat16()
    assert network.encode(network.decode(latent)).shape == latent.shape


def test_the_input_is_left_as_it_was(host_vae):
    before = [dict(vars(part)) for part in (host_vae, host_vae.first_stage_model)]
    with torch.inference_mode():
        stock_node(run(host_vae))
    assert [vars(part) for part in (host_vae, host_vae.first_stage_model)] == before


def test_the_saved_weights_are_the_inputs(host_vae):
    torch.testing.assert_close(run(host_vae).get_sd(), host_vae.get_sd(), rtol=0, atol=0)


def test_the_host_is_told_the_engines_need(host_vae):
    short, long = (run(host_vae).memory_used_decode((1, 16, frames, 60, 104), torch.float32) for frames in (21, 203))
    assert 0 < short == long < host_vae.memory_used_decode((1, 16, 21, 60, 104), torch.float32)
    assert (
        0
        < run(host_vae, vram_budget=0.1).memory_used_decode((1, 16, 21, 60, 104), torch.float32)
        <= 0.1 * 2**30
        < short
    )


def test_gradients_still_flow(host_vae):
    latent = LATENT[:, :, :1].clone().requires_grad_()
    run(host_vae).first_stage_model.decode(latent).sum().backward()
    assert latent.grad.abs().sum() > 0


def test_an_unknown_vae_passes_through_with_one_line(unknown_vae, caplog):
    assert run(unknown_vae) is unknown_vae
    [warning] = tacit_warnings(caplog)
    assert "stock way" in warning


@pytest.mark.parametrize("node", [run, tacit_node])
def test_an_unknown_algorithm_is_refused_even_where_it_would_have_no_effect(unknown_vae, node):
    with pytest.raises(InputError, match=r"no algorithm 'fft'\. Choose one of: auto, direct, winograd"):
        node(unknown_vae, algorithm="fft")


def test_a_forced_route_fails_here_and_not_after_sampling(host_vae):
    with pytest.raises(RouteError, match="NVIDIA card"):
        run(host_vae, route="sm90")


@pytest.mark.parametrize(
    ("earlier", "own", "taken"),
    [("direct", "auto", "direct"), ("auto", "direct", "direct"), ("winograd", "direct", "winograd")],
)
def test_graphs_that_name_an_algorithm_keep_it(earlier, own, taken):
    vae = SimpleNamespace(tacit_options=Options(algorithm=earlier))
    assert inheriting(Options(algorithm=own), vae).algorithm == taken
