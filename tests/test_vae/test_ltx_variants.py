"""A pruned LTX decoder, and LTX 2.5's file with the diffusion decoder."""

import json

import pytest
import torch

from comfyui_tacit import UnknownVAEError, load_vae
from comfyui_tacit.benchmarks.seeded.host_vae import seeded_vae
from comfyui_tacit.comfyui.accelerated_vae import accelerated
from comfyui_tacit.vae.options import Options

from support.checks import assert_same_pixels, tacit_warnings
from support.encoders import pixels_of, shared_vae
from support.host_families import FAMILIES, narrow_vae
from support.models import CPU, latent_of

pytestmark = pytest.mark.usefixtures("comfyui")
LTX = FAMILIES["LTX 2.3"]
DIFFUSION_DECODER = {"decoder.conv_in_x_t.weight": torch.ones(4, 48), "decoder.conv_in.weight": torch.ones(4, 128)}


@torch.no_grad()
def test_prunavaed_at_an_eighth_of_its_width(engine_calls):
    in_running_order = [
        ["res_x", 1], ["compress_all", {"multiplier": 2}],
        ["res_x", 1], ["res_x_y", {"in_channels": 64, "out_channels": 48}], ["compress_all", {}],
        ["res_x", 1], ["res_x_y", {"in_channels": 48, "out_channels": 32}], ["compress_time", {"multiplier": 2}],
        ["res_x", 1], ["compress_space", {"multiplier": 2}], ["res_x", 1],
    ]  # fmt: skip
    family = LTX._replace(config=LTX.config | {"decoder_blocks": in_running_order[::-1]})
    vae, latent = seeded_vae(family, CPU, torch.float32), latent_of(2, 1, 2, channels=128)
    expected = vae.decode(latent)
    assert_same_pixels(accelerated(vae, Options()).decode(latent), expected)
    assert engine_calls
    assert_same_pixels(load_vae(vae.get_sd(), "cpu", metadata=family.metadata).decode(latent), expected)


@torch.no_grad()
def test_the_file_with_the_diffusion_decoder_encodes_and_names_the_other_file():
    vae, pixels = shared_vae("LTX 2.3"), pixels_of(9, 32, 64)
    weights = {key: weight for key, weight in vae.get_sd().items() if not key.startswith("decoder.")}
    config = {"vae": {"encoder": {"blocks": LTX.config["encoder_blocks"]}, "decoder": {"head_dim": 64}}}
    ours = load_vae(weights | DIFFUSION_DECODER, "cpu", metadata={"config": json.dumps(config)})
    assert_same_pixels(ours.encode(pixels), vae.encode(pixels[0]))
    with pytest.raises(UnknownVAEError, match=r"LTX 2\.5's file with the diffusion decoder.*-conv- in its name\.$"):
        ours.decode(latent_of(1, 1, 1, channels=128))


@torch.no_grad()
def test_accelerate_vae_takes_its_encoder_and_says_so_once(engine_calls, caplog):
    vae, pixels = narrow_vae("LTX 2.3"), pixels_of(1, 32, 64)[0]
    vae.first_stage_model.decoder = torch.nn.ModuleDict({"conv_in_x_t": torch.nn.Linear(48, 4)})
    assert_same_pixels(accelerated(vae, Options()).encode(pixels), vae.encode(pixels))
    assert engine_calls
    [notice] = tacit_warnings(caplog)
    assert "decodes the stock way, because it is LTX 2.5's file with the diffusion decoder" in notice
