"""TacitVAEEncode, and encoding through TacitAccelerateVAE, with ComfyUI's real VAE class and stock nodes."""

import copy

import pytest
import torch

from comfyui_tacit import NODE_CLASS_MAPPINGS, BudgetError, InputError, RouteError
from comfyui_tacit.benchmarks.harness.rivals import comfyui_vae
from comfyui_tacit.comfyui import host

from support.checks import assert_same_pixels, given_to_jobs, tacit_warnings
from support.encoders import ON_THE_ENGINE, pixels_of, shared_vae
from support.models import CPU, whole_wan21

PIXELS = pixels_of(9, 72, 100)[0]


@pytest.fixture(autouse=True)
def _as_nodes_run():
    with torch.inference_mode():
        yield


def node(vae, pixels=PIXELS, **options):
    Node = NODE_CLASS_MAPPINGS["TacitVAEEncode"]
    [latent] = getattr(Node(), Node.FUNCTION)(pixels=pixels, vae=vae, **options)
    return latent["samples"]


def accelerated(vae, **options):
    return NODE_CLASS_MAPPINGS["TacitAccelerateVAE"]().accelerate(vae, **options)[0]


def stock_node(vae):
    import nodes

    return nodes.VAEEncode().encode(vae, PIXELS)[0]["samples"]


def stock_tiled_node(vae):
    import nodes

    return nodes.VAEEncodeTiled().encode(vae, PIXELS, tile_size=64, overlap=16, temporal_size=8)[0]["samples"]


def network_itself(vae):
    return vae.first_stage_model.encode(2 * vae.vae_encode_crop_pixels(PIXELS).movedim(-1, 0)[None] - 1)


@pytest.mark.parametrize("name", ON_THE_ENGINE)
def test_the_node_gives_what_vae_encode_gives(comfyui, name, engine_calls, caplog):
    assert_same_pixels(node(shared_vae(name)), stock_node(shared_vae(name)))
    assert engine_calls
    assert not tacit_warnings(caplog)


@pytest.mark.parametrize("encode", [stock_node, stock_tiled_node, network_itself])
@pytest.mark.parametrize("name", ["Wan 2.1", "LTX 2.3"])
def test_every_way_to_encode_is_accelerated_and_seamless(comfyui, name, encode, engine_calls):
    assert_same_pixels(encode(accelerated(shared_vae(name))), stock_node(shared_vae(name)))
    assert engine_calls


@pytest.mark.parametrize(
    "pixels",
    [pixels_of(5, 37, 43, channels=4)[0], pixels_of(1, 16, 16, channels=1)[0], pixels_of(17, 16, 16, batch=2)],
    ids=["RGBA", "grey", "a batch of clips"],
)
def test_channels_and_batches_are_read_as_the_host_reads_them(host_vae, pixels, engine_calls):
    assert_same_pixels(node(host_vae, pixels), host_vae.encode(pixels))
    assert engine_calls


def test_dropped_frames_get_one_line(host_vae, caplog):
    pixels = pixels_of(31, 8, 8)[0]
    assert_same_pixels(node(host_vae, pixels), host_vae.encode(pixels))
    [warning] = tacit_warnings(caplog)
    assert "last 2 of the 31 frames" in warning


@pytest.mark.parametrize(
    ("pixels", "words"),
    [(PIXELS[:, :5], "100x5"), (PIXELS[:0], "no frames"), (PIXELS[0], "must be an IMAGE"), (PIXELS / 0, "NaN")],
)
def test_unusable_pixels(host_vae, pixels, words):
    with pytest.raises(InputError, match=words):
        node(host_vae, pixels)


def test_image_to_video_gets_stocks_conditioning_for_less_work(host_vae, engine_calls):
    from comfy_extras.nodes_wan import WanImageToVideo

    def conditioning(vae):
        text = [[torch.zeros(1, 1, 8), {}]]
        [[_, extras]], *_ = WanImageToVideo.execute(text, text, vae, 32, 16, 81, 1, PIXELS[:1]).result
        return extras["concat_latent_image"]

    assert_same_pixels(conditioning(accelerated(host_vae)), conditioning(host_vae))
    first_layer_calls = engine_calls.count(engine_calls[0])
    assert first_layer_calls == 1


def hooked(vae, half):
    getattr(vae.first_stage_model, half).register_forward_hook(lambda *_: None)


def test_a_changed_encoder_is_left_to_stock_and_the_decoder_is_not(host_vae, engine_calls, caplog):
    hooked(host_vae, "encoder")
    vae = accelerated(host_vae)
    for encode in (node, stock_node, network_itself):
        assert torch.equal(encode(vae), stock_node(host_vae))
    assert not engine_calls
    assert {"encodes the stock way, because another node has changed" in line for line in tacit_warnings(caplog)} == {
        True
    }
    vae.decode(torch.zeros(1, 16, 1, 1, 1))
    assert engine_calls
    with pytest.raises(RouteError, match="cannot encode with this VAE"):
        node(host_vae, route="sm80")


def test_and_the_reverse(host_vae, engine_calls):
    hooked(host_vae, "decoder")
    assert_same_pixels(stock_node(accelerated(host_vae, route="torch")), stock_node(host_vae))
    assert engine_calls


def test_another_scaling_of_the_pixels_is_left_to_stock(host_vae, engine_calls):
    host_vae.process_input = lambda image: image
    assert torch.equal(node(host_vae), stock_node(host_vae))
    assert not engine_calls


def test_an_unknown_vae_encodes_the_stock_way_with_one_line(unknown_vae, caplog):
    assert torch.equal(node(unknown_vae), stock_node(unknown_vae))
    [warning] = tacit_warnings(caplog)
    assert "stock way" in warning


def test_a_patcher_that_is_swapped_in_is_seen(host_vae):
    vae, plain, key = accelerated(host_vae), stock_node(host_vae), "encoder.head.2.bias"
    assert_same_pixels(stock_node(vae), plain)
    patched = copy.copy(host_vae)
    patched.patcher = vae.patcher = host_vae.patcher.clone()
    patched.patcher.add_patches({key: ("diff", (torch.ones(32),))})
    assert_same_pixels(stock_node(vae), expected := stock_node(patched))
    assert (expected - plain).abs().max() > 0.1


def test_a_budget_that_only_decodes_stops_the_node_and_no_saved_graph(host_vae, caplog, monkeypatch):
    pixels, budget = pixels_of(5, 256, 256)[0], 0.005
    with pytest.raises(BudgetError, match="encoding Wan"):
        node(host_vae, pixels, vram_budget=budget)
    budgets = given_to_jobs(monkeypatch, "budget")
    assert_same_pixels(accelerated(host_vae, vram_budget=budget).encode(pixels), host_vae.encode(pixels))
    [warning] = tacit_warnings(caplog)
    assert "goes on in that minimum" in warning
    assert budget * 2**30 < budgets[-1] < 2 * budget * 2**30


def test_a_wrapper_around_the_networks_encode_runs_and_keywords_work(host_vae):
    vae, pixels, calls = accelerated(host_vae), torch.rand(1, 3, 1, 8, 8), []
    expected, inner = host_vae.first_stage_model.encode(pixels), vae.first_stage_model.encode
    assert torch.equal(inner(x=pixels), expected)
    vae.first_stage_model.encode = lambda x: calls.append(x) or inner(x)
    assert torch.equal(vae.first_stage_model.encode(pixels), expected)
    assert len(calls) == 1


def test_what_the_host_does_to_a_5d_batch_is_told(host_vae, caplog):
    with pytest.raises(InputError, match=r"crops the frames of a 5-D batch .* leaves 0 of 5"):
        node(host_vae, pixels_of(5, 8, 8))
    node(host_vae, pixels_of(17, 8, 8))
    assert "leaves 16 of 17" in tacit_warnings(caplog)[0]


def test_whole_numbers_are_left_to_the_host(host_vae):
    pixels = pixels_of(1, 8, 8)[0] > 0.5
    assert torch.equal(accelerated(host_vae).encode(pixels), host_vae.encode(pixels))


def test_the_host_is_told_the_engines_need(host_vae):
    def need(vae, frames):
        return vae.memory_used_encode((1, 3, frames, 480, 832), torch.float32)

    assert 0 < need(accelerated(host_vae), 81) == need(accelerated(host_vae), 813) < need(host_vae, 81)
    assert 0 < need(accelerated(host_vae, vram_budget=0.2), 81) <= 0.2 * 2**30 < need(accelerated(host_vae), 81)


def test_gradients_still_flow(comfyui):
    with torch.inference_mode(False), torch.enable_grad():
        pixels = torch.rand(1, 3, 1, 8, 8, requires_grad=True)
        accelerated(comfyui_vae(whole_wan21(), CPU, torch.float32)).first_stage_model.encode(pixels).sum().backward()
    assert pixels.grad.abs().sum() > 0


def test_cancel_stops_an_encode_before_its_end(host_vae, engine_calls, monkeypatch):
    def cancelled():
        raise KeyboardInterrupt

    node(host_vae, pixels := pixels_of(41, 8, 8)[0])
    whole = len(engine_calls)
    monkeypatch.setattr(host, "raise_if_cancelled", cancelled)
    with pytest.raises(KeyboardInterrupt):
        accelerated(host_vae).encode(pixels)
    assert len(engine_calls) - whole < whole / 4
