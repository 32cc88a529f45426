"""`accelerate`, against diffusers' own results."""

import copy
import inspect
import pickle

import diffusers
import pytest
import torch

from comfyui_tacit import InputError, accelerate
from comfyui_tacit.adapters.diffusers_vae import accelerate as adapter
from comfyui_tacit.kernels.runtime.card import Card
from comfyui_tacit.kernels.runtime.launch import launch_counts

from support.checks import tacit_warnings
from support.diffusers_models import VAES, seeded_vae, video_from, wan_pipeline
from support.models import latent_of

LATENT = latent_of(2, 2, 3)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def vae():
    return seeded_vae()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def pixels_of(frames, side, batch=1):
    return latent_of(frames, side, side, batch, channels=3).tanh()


@pytest.mark.parametrize("name", VAES)
def test_decode_and_encode_return_what_diffusers_returns(name, engine_calls, caplog):
    vae = seeded_vae(name)
    timestep = (torch.tensor([0.05, 0.05]),) if name.startswith("LTX") else ()
    pixels = pixels_of(9, 64, 2) if timestep else pixels_of(5, 16, 2)
    if name == "Qwen-Image 2.1":
        pixels = latent_of(1, 32, 32, 2, channels=4).tanh()
    elif name.startswith(("SD", "Flux")):
        pixels = pixels[:, :, 0]
    stock = vae.encode(pixels).latent_dist
    expected = vae.decode(stock.mean, *timestep)
    assert accelerate(vae) is vae
    decoded, posterior = vae.decode(stock.mean, *timestep), vae.encode(pixels).latent_dist
    assert (type(decoded), decoded.sample.is_contiguous()) == (type(expected), True)
    assert_same(decoded.sample, expected.sample)
    assert_same(posterior.parameters, stock.parameters)
    assert engine_calls
    assert not tacit_warnings(caplog)


def test_older_releases_whose_methods_hide_their_signatures(vae, engine_calls, monkeypatch):
    expected = vae.decode(LATENT).sample
    monkeypatch.delattr(type(vae).decode, "__wrapped__", raising=False)
    assert_same(accelerate(vae).decode(LATENT, False)[0], expected)
    assert engine_calls


def test_a_wan_pipeline_gives_the_same_video(vae, engine_calls):
    pipeline = wan_pipeline(vae)
    stock = video_from(pipeline)
    accelerate(pipeline.vae)
    assert_same(video_from(pipeline), stock)
    assert stock.std() > 0.1
    assert engine_calls


def test_the_variance_costs_a_pass_only_when_asked_for_and_is_of_the_pixels_as_they_were(vae, engine_calls):
    pixels = pixels_of(1, 8)
    expected = vae.encode(pixels).latent_dist.sample(torch.Generator().manual_seed(0))
    [posterior] = accelerate(vae).encode(x=pixels, return_dict=False)
    posterior.mode()
    calls = len(engine_calls)
    pixels.zero_()
    assert_same(posterior.sample(torch.Generator().manual_seed(0)), expected)
    assert torch.equal(pickle.loads(pickle.dumps(posterior)).std, posterior.std)
    assert len(engine_calls) == 2 * calls > 0


def test_gradients_go_to_the_original(vae, engine_calls, caplog):
    accelerate(vae)
    latent = LATENT.clone().requires_grad_()
    with torch.enable_grad():
        vae.decode(LATENT).sample.sum().backward()
        vae.requires_grad_(False).decode(latent).sample.sum().backward()
        assert vae.decoder.conv_in.weight.grad.any()
        assert latent.grad.any()
        assert not engine_calls
        vae.decode(LATENT)
    assert engine_calls
    assert "torch.no_grad()" in tacit_warnings(caplog)[0]


def test_weights_are_read_again_only_after_they_change(vae, monkeypatch):
    reads, read = [], adapter.read_checkpoint
    monkeypatch.setattr(adapter, "read_checkpoint", lambda *args: reads.append(1) or read(*args))
    before = accelerate(vae).decode(LATENT).sample
    vae.decode(LATENT)
    assert len(reads) == 1
    vae.decoder.conv_out.weight.data.mul_(0.5)
    assert_same(after := vae.decode(LATENT).sample, type(vae).decode(vae, LATENT).sample)
    assert (after - before).abs().max() > 0.1


@pytest.mark.parametrize("change", [lambda weight: weight * 2, torch.neg, lambda weight: weight.flip(0)])
def test_a_change_that_cancels_out_in_a_plain_sum_is_noticed(vae, change):
    accelerate(vae).decode(LATENT)
    vae.decoder.conv_in.weight.data = change(vae.decoder.conv_in.weight.data)
    assert_same(vae.decode(LATENT).sample, type(vae).decode(vae, LATENT).sample)


def test_dtypes_follow_the_vae_the_option_and_autocast(vae):
    exact = accelerate(vae).decode(LATENT).sample
    with torch.autocast("cpu", torch.bfloat16):
        assert vae.decode(LATENT).sample.dtype == type(vae).decode(vae, LATENT).sample.dtype == torch.bfloat16
    rough = accelerate(vae, dtype=torch.bfloat16).decode(LATENT).sample
    assert rough.dtype == torch.float32
    assert 1e-3 < (rough - exact).abs().max() < 0.2
    assert accelerate(vae.bfloat16()).decode(LATENT.bfloat16()).sample.dtype == torch.bfloat16


def test_a_copy_is_its_own_vae_and_deleting_the_methods_undoes_it(vae, engine_calls):
    signature, stock = inspect.signature(vae.decode), vae.decode(LATENT).sample
    accelerate(vae).decode(LATENT)
    assert inspect.signature(vae.decode) == signature
    twin = copy.deepcopy(vae)
    for weight in twin.decoder.conv_out.parameters():
        weight.neg_()
    assert_same(twin.decode(LATENT).sample, -stock)
    engine_calls.clear()
    del vae.decode, vae.encode
    assert torch.equal(vae.decode(LATENT).sample, stock)
    assert not engine_calls


def offload(way, vae, device):
    from accelerate import cpu_offload, cpu_offload_with_hook

    if way == "model":
        cpu_offload_with_hook(vae, device)
    elif way == "sequential":
        cpu_offload(vae, device)
    else:
        vae.enable_group_offload(device, offload_type="leaf_level")


@pytest.mark.parametrize("way", ["model", "sequential", "group"])
def test_offloading_still_works(vae, engine_calls, monkeypatch, way):
    stock, hook_calls = vae.decode(LATENT).sample, []
    offload(way, accelerate(vae), torch.device("cpu"))
    if way == "model":
        monkeypatch.setattr(vae._hf_hook, "pre_forward", hook_calls.append)
    assert_same(vae.decode(LATENT).sample, stock)
    assert engine_calls
    assert hook_calls == [vae] * (way == "model")
    monkeypatch.setattr(adapter, "read_checkpoint", lambda *_: pytest.fail("The weights are read again."))
    vae.decode(LATENT)
    assert vae.decoder.conv_in.weight.is_meta == (way == "sequential")


def circular(vae, _):
    vae.decoder.up_blocks[0].upsamplers[0].resample[1].padding_mode = "circular"


@pytest.mark.parametrize(
    ("alter", "words"),
    [
        (circular, "changed its decoder.up_blocks.0"),
        (lambda vae, _: vae.decoder.register_forward_hook(lambda _, __, out: -out), "changed its decoder"),
        (lambda vae, _: vae.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32), "quantised"),
        (lambda vae, _: vae.register_to_config(patch_size=1), "patches"),
        (
            lambda vae, disk: vae.enable_group_offload("cpu", offload_type="leaf_level", offload_to_disk_path=disk),
            "disk",
        ),
    ],
)
def test_what_the_engine_would_not_reproduce_is_left_to_diffusers(vae, engine_calls, caplog, tmp_path, alter, words):
    alter(accelerate(vae), str(tmp_path))
    assert torch.equal(vae.decode(LATENT).sample, type(vae).decode(vae, LATENT).sample)
    assert not engine_calls
    assert words in tacit_warnings(caplog)[0]


def test_so_are_other_networks_shapes_timesteps_and_noise(engine_calls, caplog):
    accelerate(seeded_vae(num_res_blocks=1)).decode(LATENT)
    accelerate(seeded_vae()).encode(pixels_of(1, 12))
    latent = latent_of(1, 1, 1, batch=2, channels=128)
    accelerate(seeded_vae("LTX 0.9.5")).decode(latent, torch.tensor([0.0, 0.05]))
    accelerate(
        seeded_vae("LTX 0.9.0", decoder_inject_noise=(True, *[False] * 4), decoder_block_out_channels=(8,) * 4)
    ).decode(latent)
    accelerate(seeded_vae("SD 1.5", norm_num_groups=8)).decode(torch.ones(1, 4, 2, 2))
    reasons = ["resembles the Wan", "shape (1, 3, 1, 12, 12)", "for each clip", "draws noise", "its groups"]
    assert all(words in line for words, line in zip(reasons, tacit_warnings(caplog), strict=True))
    assert "Check that" not in caplog.text  # That advice is for those who load a file.
    assert not engine_calls


def test_an_old_torch_leaves_the_vae_as_it_was(vae, caplog, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.3.1"))
    assert not {"decode", "encode"} & set(vars(accelerate(vae)))
    assert "needs torch 2.5 or newer, and this is 2.3.1" in tacit_warnings(caplog)[0]


def test_hunyuan_15_is_left_as_it_was_and_a_pipeline_is_refused(vae, caplog):
    with torch.device("meta"):
        hunyuan = diffusers.AutoencoderKLHunyuanVideo15()
    assert "decode" not in vars(accelerate(hunyuan))
    assert "attention sees only earlier frames" in tacit_warnings(caplog)[0]
    with pytest.raises(InputError, match=r"Pass its \.vae"):
        accelerate(wan_pipeline(vae))
    with pytest.raises(InputError, match="no algorithm"):
        accelerate(vae, algorithm="fast")


@pytest.mark.parametrize(
    ("card", "allows_tf32", "options", "is_left"),
    [
        (Card("NVIDIA H100", (9, 0), 132), True, {}, True),
        (Card("NVIDIA H100", (9, 0), 132), False, {}, False),
        (Card("NVIDIA H100", (9, 0), 132), True, {"vram_budget": 2**30}, False),
        (Card("NVIDIA H100", (9, 0), 132), True, {"dtype": torch.bfloat16}, False),
        (Card("NVIDIA GeForce RTX 4090", (8, 9), 128), True, {}, False),
    ],
)
def test_fp32_is_left_to_a_faster_tf32(vae, engine_calls, monkeypatch, caplog, card, allows_tf32, options, is_left):
    monkeypatch.setattr(adapter, "card_of", lambda _: card)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allows_tf32)
    assert accelerate(vae, **options).decode(LATENT).sample.isfinite().all()
    assert (not engine_calls, "dtype=torch.bfloat16" in "".join(tacit_warnings(caplog))) == (is_left, is_left)


def test_torchs_newer_setting_turns_tf32_off_too(vae, engine_calls, monkeypatch):
    monkeypatch.setattr(adapter, "card_of", lambda _: Card("NVIDIA H100", (9, 0), 132))
    before, torch.backends.cudnn.conv.fp32_precision = torch.backends.cudnn.conv.fp32_precision, "ieee"
    try:
        assert accelerate(vae).decode(LATENT).sample.isfinite().all()
    finally:
        torch.backends.cudnn.conv.fp32_precision = before
    assert engine_calls


@pytest.mark.gpu("sm80")
@pytest.mark.parametrize("way", ["resident", "model", "sequential", "group"])
def test_on_the_gpu_the_kernels_run_err_no_more_than_diffusers_and_leave_nothing(way):
    vae, pixels, device = seeded_vae(base_dim=32), pixels_of(5, 64), torch.device("cuda", 0)
    exact_latent = vae.encode(pixels).latent_dist.parameters
    latent = exact_latent[:, :16].bfloat16()
    exact = vae.decode(latent.float()).sample
    torch.nn.Module.to(vae, torch.bfloat16)
    vae.to(device) if way == "resident" else offload(way, vae, device)

    def errors():
        frames = vae.decode(latent.to(device)).sample
        moments = vae.encode(pixels.to(device, torch.bfloat16)).latent_dist.parameters
        assert {(each.device, each.dtype) for each in (frames, moments)} == {(device, torch.bfloat16)}
        return torch.stack([(frames.cpu() - exact).norm(), (moments.cpu() - exact_latent).norm()])

    def allocated():
        torch._C._cuda_clearCublasWorkspaces()
        return torch.cuda.memory_allocated()

    stock, launches, held = errors(), launch_counts.total(), allocated()
    accelerate(vae)
    assert (errors() <= 1.1 * stock).all()
    assert launch_counts.total() > launches
    assert allocated() - held < 2**22  # The packed decoder alone takes 16 MB.
