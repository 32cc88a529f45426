"""What ComfyUI could decode or encode by itself still works in the nodes when the engine cannot fit it."""

import pytest
import torch

from comfyui_tacit import NODE_CLASS_MAPPINGS
from comfyui_tacit.comfyui import decoding, host
from comfyui_tacit.comfyui.accelerated_vae import accelerated
from comfyui_tacit.errors import OutOfMemoryError
from comfyui_tacit.kernels.conv.attention import check_key_count
from comfyui_tacit.kernels.conv.torch_route import TorchMethod
from comfyui_tacit.runner.stock_nodes import FileVAE
from comfyui_tacit.vae import job
from comfyui_tacit.vae.engine import memory
from comfyui_tacit.vae.families import autoencoder_kl
from comfyui_tacit.vae.latent import check_shape
from comfyui_tacit.vae.options import Options
from comfyui_tacit.vae.planner.plan import Planner

from support.checks import tacit_warnings
from support.encoders import pixels_of, shared_vae
from support.models import NARROW_HUNYUAN_15, latent_of, seeded_model

LATENT, PIXELS = latent_of(1, 1, 2)[:, :, 0], pixels_of(1, 8, 16)[0]
pytestmark = pytest.mark.usefixtures("comfyui")


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


@pytest.fixture
def full_card(monkeypatch):
    def run_out_of_memory(*_):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(TorchMethod, "pack", run_out_of_memory)
    monkeypatch.setattr(TorchMethod, "convolve", run_out_of_memory)
    monkeypatch.setattr(Planner, "least_budget", property(lambda planner: planner.unlimited.peak_bytes))


def _streamed(vae):
    with decoding.streamed(vae, LATENT, Options()) as (chunks, _):
        return torch.cat(list(chunks))


def _in_tacits_node(vae):
    return NODE_CLASS_MAPPINGS["TacitVAEDecode"]().decode({"samples": LATENT}, vae)[0]


def _as_network(vae):
    return vae.first_stage_model.decode(LATENT).add(1).div(2).clamp(0, 1).movedim(1, -1)


@pytest.mark.parametrize("decode", [_in_tacits_node, _streamed, _as_network])
def test_a_budget_that_is_too_small(decode, caplog):
    vae = shared_vae("Flux 1")
    assert torch.equal(decode(accelerated(vae, Options(budget=1000))), vae.decode(LATENT))
    assert "ComfyUI decodes it instead" in tacit_warnings(caplog)[0]


def test_a_full_card_leaves_the_tiles_to_the_host(full_card, caplog):
    vae, latent, tiles = shared_vae("Flux 1"), latent_of(1, 1, 3)[:, :, 0], {"tile_x": 2, "tile_y": 2, "overlap": 0}
    assert torch.equal(accelerated(vae, Options()).decode_tiled(latent, **tiles), vae.decode_tiled(latent, **tiles))
    assert "ComfyUI decodes it instead" in tacit_warnings(caplog)[0]


@pytest.mark.parametrize("name", ["Flux 1", "Wan 2.1"])
def test_another_nodes_encode_on_a_full_card(name, full_card):
    vae = shared_vae(name)
    assert torch.equal(accelerated(vae, Options(budget=2**30)).encode(PIXELS), vae.encode(PIXELS))


def test_the_headless_runner_has_no_host_to_turn_to(full_card, monkeypatch, tmp_path):
    monkeypatch.setattr(host, "new_output_path", lambda *_: tmp_path / "saved.latent")
    vae = FileVAE(seeded_model(NARROW_HUNYUAN_15))
    with pytest.raises(OutOfMemoryError, match="smaller or shorter clip"):
        vae.decode(latent_of(1, 1, 1, channels=32))


def test_ram_that_holds_the_result_but_not_the_tiles(monkeypatch, tmp_path):
    vae = shared_vae("Flux 1")
    monkeypatch.setattr(job.Job, "fill", lambda *_: memory.new_buffer((2**50,), torch.float32))
    assert torch.equal(_in_tacits_node(vae), vae.decode(LATENT))
    monkeypatch.setattr(memory, "_most_host_bytes", lambda: 0)
    monkeypatch.setattr(host, "new_output_path", lambda *_: tmp_path / "saved.latent")
    with pytest.raises(OutOfMemoryError, match="decoded frames need"):
        _in_tacits_node(vae)


def test_a_picture_whose_keys_lie_beyond_32_bit_addresses(monkeypatch, caplog):
    check_shape((1, 16, 1182, 1182), autoencoder_kl.describe())
    with pytest.raises(OutOfMemoryError, match="too large for attention"):
        check_shape((1, 16, 1183, 1183), autoencoder_kl.describe())
    monkeypatch.setattr(
        "comfyui_tacit.vae.latent.check_key_count", lambda pixels, *rest: check_key_count(pixels << 30, *rest)
    )
    vae = shared_vae("Flux 1")
    assert torch.equal(_in_tacits_node(vae), vae.decode(LATENT))
    assert torch.equal(accelerated(vae, Options()).encode(PIXELS), vae.encode(PIXELS))
    assert "too large for attention" in tacit_warnings(caplog)[0]


@pytest.mark.parametrize(("module", "setting"), [("decoder", "tanh_out"), ("regularization", "sample")])
def test_settings_that_the_weights_do_not_show(module, setting, monkeypatch):
    def both_ways(vae):
        torch.manual_seed(0)
        return vae.decode(LATENT) if module == "decoder" else vae.encode(PIXELS)

    vae = shared_vae("Flux 1")
    monkeypatch.setattr(getattr(vae.first_stage_model, module), setting, True)
    assert torch.equal(both_ways(accelerated(vae, Options())), both_ways(vae))
