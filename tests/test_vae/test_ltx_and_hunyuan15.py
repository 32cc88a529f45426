"""LTX and HunyuanVideo 1.5 on the engine, against ComfyUI's own decoders."""

import json

import av
import pytest
import torch
from safetensors.torch import save_file

from comfyui_tacit import load_vae
from comfyui_tacit.benchmarks.harness.measure import error_against
from comfyui_tacit.benchmarks.seeded.host_vae import zero_noise
from comfyui_tacit.cli import main
from comfyui_tacit.comfyui import host, host_vae
from comfyui_tacit.comfyui.host_vae import autoencoder_of
from comfyui_tacit.errors import InputError, OutOfMemoryError, UnknownVAEError
from comfyui_tacit.kernels.conv.attention import check_key_count
from comfyui_tacit.kernels.runtime.card import standing_in_for
from comfyui_tacit.nodes import TacitAccelerateVAE, TacitVAEDecode, TacitVAEEncode
from comfyui_tacit.vae.engine.noise import seeded_noise
from comfyui_tacit.vae.families import hunyuan15
from comfyui_tacit.vae.families.recognition import recognise
from comfyui_tacit.vae.latent import check_shape

from support.checks import assert_same_pixels, by_row_pairs, on_route, poisoned_allocations, tacit_warnings
from support.emulator import RTX_4090
from support.host_families import FAMILIES, narrow_vae
from support.models import CPU, EVERY_LTX_BLOCK, job_of, latent_for, latent_of, save_latent, seeded_model
from support.routes import GEFORCE_WAYS, GPU, GPU_WAYS, opened

pytestmark = pytest.mark.usefixtures("comfyui")
ON_THE_ENGINE = pytest.mark.parametrize("name", [name for name in FAMILIES if name.startswith("LTX") or "1.5" in name])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def quiet_vae(name, *placement):
    return zero_noise(narrow_vae(name, *placement))


def latent_in(name, *size, batch=1):
    return latent_of(*size, batch, FAMILIES[name].latent_channels)


def saved(path, name, metadata, prefix=""):
    weights = quiet_vae(name).first_stage_model.state_dict()
    save_file({prefix + key: weight.contiguous() for key, weight in weights.items()}, path, metadata)
    return path


def with_config(name, **changes):
    return {"config": json.dumps({"vae": FAMILIES[name].config | changes})}


@ON_THE_ENGINE
@pytest.mark.parametrize(("size", "batch"), [((1, 2, 3), 2), ((2, 3, 2), 1), ((9, 2, 2), 1)], ids=str)
def test_matches_the_hosts_fp32_decode(name, size, batch):
    vae, latent = quiet_vae(name), latent_in(name, *size, batch=batch)
    with poisoned_allocations():
        frames = autoencoder_of(vae).decode(latent)
    # The host cannot condition a batch on the timestep.
    assert_same_pixels(frames, torch.cat([vae.decode(item) for item in latent.split(1)]), tolerance=2e-5)


@pytest.mark.parametrize("changes", [{"causal_decoder": True}, {"spatial_padding_mode": "replicate"}], ids=str)
def test_the_files_metadata_decides_what_the_weights_do_not_show(tmp_path, changes):
    from comfy.sd import VAE

    name, metadata = "LTX 2.0", with_config("LTX 2.0", **changes)
    loaded = VAE(quiet_vae(name).first_stage_model.state_dict(), CPU, dtype=torch.float32, metadata=metadata)
    latent = latent_in(name, 2, 2, 2)
    expected = loaded.decode(latent)
    assert (expected - quiet_vae(name).decode(latent)).abs().max() > 0.1
    assert_same_pixels(autoencoder_of(loaded).decode(latent), expected)
    checkpoint = saved(tmp_path / "whole.safetensors", name, metadata, prefix="vae.")
    assert_same_pixels(load_vae(checkpoint, "cpu").decode(latent), expected)


@pytest.mark.parametrize("name", ["LTX 0.9.0", "LTX 0.9.1", "LTX 0.9.5", "HunyuanVideo 1.5"])
def test_versions_that_need_no_metadata(tmp_path, name):
    vae, latent = quiet_vae(name), latent_in(name, 1, 2, 2)
    vae.first_stage_model.decode_noise_scale = 0.025
    path = saved(tmp_path / "vae.safetensors", name, {"config": "another tool's"})
    assert_same_pixels(load_vae(path, "cpu").decode(latent), autoencoder_of(vae).decode(latent))


def test_hunyuan_15_under_diffusers_names():
    from diffusers import AutoencoderKLHunyuanVideo15

    with torch.device("meta"):
        weights = AutoencoderKLHunyuanVideo15().state_dict()
    description, stored_keys = recognise({key: tuple(weight.shape) for key, weight in weights.items()})
    assert description.family == "HunyuanVideo 1.5"
    assert stored_keys["decoder.mid.attn_1.k.bias"] == "decoder.mid_block.attentions.0.to_k.bias"


def test_diffusers_copy_of_ltx_is_named():
    from diffusers import AutoencoderKLLTXVideo

    with torch.device("meta"):
        weights = AutoencoderKLLTXVideo().state_dict()
    with pytest.raises(UnknownVAEError, match="diffusers' copy of an LTX VAE"):
        recognise({key: tuple(weight.shape) for key, weight in weights.items()})


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (None, "without the configuration"),
        ({"norm_layer": "group_norm"}, "norm_layer 'group_norm'"),
        ({"spatial_padding_mode": "circular"}, "spatial_padding_mode 'circular'"),
        ({"dims": [2, 1]}, r"dims \[2, 1\]"),
        ({"decoder_blocks": [["attn_res_x", 2]]}, "the block.*attn_res_x"),
        ({"decoder_blocks": [["res_x", {"num_layers": 10**9}]]}, "num_layers"),
        ({"decoder_blocks": "res_x"}, "decoder_blocks"),
        ({"decoder_blocks": [["res_x", 2]]}, "resembles the LTX VAE, but"),
        ({"timestep_conditioning": True, "decode_timestep": 10**400}, "decode_timestep"),
        ({"timestep_conditioning": True}, "timestep_scale_multiplier is missing"),
    ],
    ids=str,
)
def test_a_configuration_that_does_not_fit_is_refused_by_name(tmp_path, changes, reason):
    path = saved(tmp_path / "vae.safetensors", "LTX 2.3", changes and with_config("LTX 2.3", **changes))
    with pytest.raises(UnknownVAEError, match=reason):
        load_vae(path, "cpu")


def test_damaged_metadata_is_not_replaced_by_a_guess(tmp_path):
    path = saved(tmp_path / "vae.safetensors", "LTX 0.9.5", {"config": with_config("LTX 2.0")["config"][:-9]})
    with pytest.raises(InputError, match=r"metadata of .* is damaged"):
        load_vae(path, "cpu")


def test_the_command_writes_the_familys_frame_rate(tmp_path):
    vae = saved(tmp_path / "vae.safetensors", "LTX 2.3", FAMILIES["LTX 2.3"].metadata)
    latent, video = save_latent(latent_in("LTX 2.3", 2, 1, 1), tmp_path / "a.latent"), tmp_path / "a.mp4"
    assert main(["decode", str(latent), "--vae", str(vae), "-o", str(video), "--device", "cpu"]) == 0
    with av.open(video) as file:
        assert (file.streams.video[0].average_rate, file.streams.video[0].frames) == (24, 9)


def test_the_accelerated_network_fills_the_hosts_buffer_from_the_engine(engine_calls):
    vae, latent = quiet_vae("LTX 2.3"), latent_in("LTX 2.3", 2, 2, 2)
    network = TacitAccelerateVAE().accelerate(vae)[0].first_stage_model
    buffer = torch.full(network.decode_output_shape(latent.shape), torch.nan)
    assert network.decode(latent, output_buffer=buffer) is buffer
    assert engine_calls
    assert_same_pixels(buffer, vae.first_stage_model.decode(latent))


def test_a_clip_too_long_for_exact_attention_goes_to_the_host_unless_there_is_a_budget(monkeypatch, caplog, tmp_path):
    vae, latent = quiet_vae("HunyuanVideo 1.5"), latent_in("HunyuanVideo 1.5", 2, 2, 2)
    monkeypatch.setattr(
        "comfyui_tacit.vae.latent.check_key_count", lambda pixels, *rest: check_key_count(pixels << 22, *rest)
    )
    monkeypatch.setattr(host, "new_output_path", lambda *_: tmp_path / "saved.latent")
    assert_same_pixels(TacitVAEDecode().decode({"samples": latent}, vae)[0], vae.decode(latent)[0])
    assert "too long for attention" in tacit_warnings(caplog)[0]
    assert "ComfyUI decodes it instead" in tacit_warnings(caplog)[0]
    with pytest.raises(OutOfMemoryError, match=r"shorter parts.*saved\.latent"):
        TacitVAEDecode().decode({"samples": latent}, vae, vram_budget=1.0)

    caplog.clear()
    pixels = torch.rand(5, 32, 32, 3)
    assert torch.equal(TacitVAEEncode().encode(pixels, vae)[0]["samples"], vae.encode(pixels))
    assert "ComfyUI encodes it instead" in tacit_warnings(caplog)[0]


def test_a_clip_too_long_for_attention_is_refused_with_the_other_checks_of_a_latent():
    wide = hunyuan15.describe((512, 8, 8, 8, 8))
    check_shape((1, 32, 1023, 64, 64), wide)
    with pytest.raises(InputError, match="takes 4,194,303 latent pixels and not 4,198,400"):
        check_shape((1, 32, 1025, 64, 64), wide)


def test_another_nodes_timestep_is_followed_and_its_padding_noticed():
    vae, latent = quiet_vae("LTX 0.9.5"), latent_in("LTX 0.9.5", 1, 2, 2)
    before = autoencoder_of(vae).decode(latent)
    vae.first_stage_model.decode_timestep = 0.3
    assert (vae.decode(latent) - before).abs().max() > 0.01
    assert_same_pixels(autoencoder_of(vae).decode(latent), vae.decode(latent))

    vae.first_stage_model.decode_noise_scale, vae.first_stage_model.timestep_conditioning = 0.5, False
    assert_same_pixels(autoencoder_of(vae).decode(latent), vae.decode(latent))

    vae.first_stage_model.decoder.conv_out.conv.padding_mode = "zeros"
    with pytest.raises(UnknownVAEError, match=r"changed its decoder\.conv_out"):
        autoencoder_of(vae)


def test_given_the_same_noise_the_host_gives_the_same_pixels(monkeypatch):
    vae, latent, seed = narrow_vae("LTX 0.9.1"), latent_in("LTX 0.9.1", 2, 2, 3), 7
    model = autoencoder_of(vae)
    frames = job_of(model, latent, seed=seed).collect(CPU)
    assert (frames - job_of(model, latent).collect(CPU)).abs().max() > 0.05

    stages = zip(model.description.stages, model.description.extents((2, 2, 3)), strict=False)
    planes = [seeded_noise(seed, stage.noise, extent[1:]) for stage, extent in stages if stage.noise]
    latent_noise = seeded_noise(seed, "latent", (2, 2, 3, 128)).movedim(-1, 0)[None]
    monkeypatch.setattr(torch, "randn", lambda *_, **__: planes.pop(0))
    monkeypatch.setattr(torch, "randn_like", lambda _: latent_noise)
    assert_same_pixels(frames, vae.decode(latent))
    assert not planes


def test_noise_depends_on_the_whole_seed_and_on_nothing_else():
    model = seeded_model(EVERY_LTX_BLOCK)
    latent, state = latent_for(model, 2, 2, 2, batch=2), torch.get_rng_state()
    given = latent.clone()
    frames = job_of(model, latent, seed=5).collect(CPU)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(latent, given)
    assert torch.equal(job_of(model, latent[1:], seed=5).collect(CPU), frames[1:])
    assert not torch.equal(job_of(model, latent, seed=5 + 2**32).collect(CPU), frames)
    for seed in (-1, 2**64, 1.5, None, True):
        with pytest.raises(InputError, match="seed must be a whole number"):
            job_of(model, latent, seed=seed)


def our_errors_and_stocks(name, way, algorithm):
    """For a still and for a clip."""
    exact, stock = (quiet_vae(name, GPU, dtype) for dtype in (torch.float32, way.dtype))
    opened(way, [])
    for size in [(1, 2, 3), (10, 5, 7)]:
        latent = latent_in(name, *size)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            reference = exact.decode(latent)
        with on_route(way.name), poisoned_allocations():
            frames = autoencoder_of(stock).decode(latent, route=way.name, algorithm=algorithm)
        yield error_against(reference, frames), error_against(reference, stock.decode(latent))


@ON_THE_ENGINE
@pytest.mark.parametrize("way", GPU_WAYS, indirect=True)
def test_no_further_from_fp32_than_stock(name, way):
    for ours, theirs in our_errors_and_stocks(name, way, "direct"):
        if way.dtype == torch.float32:
            assert ours.worst_pixel <= 1e-4
        else:
            assert ours.whole <= theirs.whole
            assert ours.worst_frame <= theirs.worst_frame
            # The largest of many random errors varies too much to compare exactly.
            assert ours.worst_pixel <= 1.5 * theirs.worst_pixel


@ON_THE_ENGINE
@pytest.mark.parametrize("way", [way for way in GEFORCE_WAYS if way in GPU_WAYS], indirect=True)
def test_fp16_chains_are_no_further_from_fp32_than_stock(name, way):
    with by_row_pairs("half_pairs", "pairs"):
        errors = list(our_errors_and_stocks(name, way, "auto"))
    assert all(ours.whole <= theirs.whole and ours.worst_frame <= theirs.worst_frame for ours, theirs in errors)
    # A norm over eight channels magnifies the error of a few pixels, and the still alone has too few of those.
    assert max(ours.worst_pixel for ours, _ in errors) <= 1.5 * max(theirs.worst_pixel for _, theirs in errors)


@pytest.mark.parametrize(
    ("card", "flag", "algorithm", "dtype"),
    [
        ("RTX 2060", None, "auto", torch.float16),
        ("RTX 2060", None, "direct", torch.float32),
        ("RTX 2060", "fp32_vae", "auto", torch.float32),
        ("RTX 2060", "force_fp32", "auto", torch.float32),
        ("RTX 3060", None, "auto", torch.float32),
    ],
    ids=str,
)
def test_ltx_runs_in_fp16_where_the_host_gives_it_fp32_for_want_of_bf16(monkeypatch, card, flag, algorithm, dtype):
    monkeypatch.setattr(host_vae, "card_of", lambda _: standing_in_for(card, RTX_4090))
    if flag:
        monkeypatch.setattr(f"comfy.cli_args.args.{flag}", True)
    job = job_of(autoencoder_of(quiet_vae("LTX 0.9.5")), latent_in("LTX 0.9.5", 1, 1, 1), algorithm=algorithm)
    assert job.route.dtype == dtype


def test_if_it_overflows_there_it_goes_on_in_fp32(monkeypatch, caplog):
    monkeypatch.setattr(host_vae, "card_of", lambda _: standing_in_for("RTX 2060", RTX_4090))
    vae, latent = quiet_vae("LTX 0.9.5"), latent_in("LTX 0.9.5", 1, 2, 2) * 1e5
    assert_same_pixels(autoencoder_of(vae).decode(latent), vae.decode(latent))
    assert tacit_warnings(caplog) == ["[Tacit] The decoder overflowed fp16, so the decode is redone in fp32."]
    assert job_of(autoencoder_of(vae), latent).route.dtype == torch.float16
