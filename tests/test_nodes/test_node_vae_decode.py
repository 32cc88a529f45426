"""TacitVAEDecode, with ComfyUI's real VAE class."""

import copy
import gc
import re

import pytest
import torch

from comfyui_tacit import NODE_CLASS_MAPPINGS
from comfyui_tacit.comfyui import host
from comfyui_tacit.errors import DecodeError, InputError, OutOfMemoryError, RouteError
from comfyui_tacit.files.latent_file import load_latent
from comfyui_tacit.kernels.conv.torch_route import TorchMethod

from support.checks import assert_same_pixels, tacit_warnings
from support.models import latent_of

Node = NODE_CLASS_MAPPINGS["TacitVAEDecode"]
LATENT = latent_of(3, 3, 4)


@torch.inference_mode()
def run(vae, latent=LATENT, **options):
    [images] = getattr(Node(), Node.FUNCTION)(samples={"samples": latent}, vae=vae, **options)
    return images


@torch.inference_mode()
def stock(vae, latent=LATENT):
    import nodes

    return nodes.VAEDecode().decode(vae, {"samples": latent})[0]


def test_saved_workflows_rely_on_these_names_and_their_order():
    inputs = Node.INPUT_TYPES()
    assert list(inputs["required"]) == ["samples", "vae"]
    assert list(inputs["optional"]) == ["route", "vram_budget", "decoder_seed", "algorithm"]
    assert Node.RETURN_TYPES == ("IMAGE",)


@pytest.mark.parametrize(
    "latent", [LATENT, latent_of(2, 2, 3, batch=3), latent_of(1, 5, 3)], ids=["clip", "batch", "still"]
)
def test_same_images_as_stock(host_vae, engine_calls, caplog, latent):
    assert_same_pixels(run(host_vae, latent), stock(host_vae, latent))
    assert engine_calls
    assert not tacit_warnings(caplog)


def test_the_algorithm_is_auto_unless_another_is_chosen(host_vae, job_algorithms):
    run(host_vae)
    run(host_vae, algorithm="winograd")
    assert job_algorithms == ["auto", "winograd"]


def test_a_4d_latent_is_one_frame(host_vae):
    assert_same_pixels(run(host_vae, LATENT[:, :, 0]), stock(host_vae, LATENT[:, :, :1]))


def test_the_video_of_a_nested_latent_is_decoded(host_vae):
    from comfy.nested_tensor import NestedTensor

    assert torch.equal(run(host_vae, NestedTensor([LATENT, torch.zeros(1, 8, 20, 16)])), run(host_vae))


def test_the_inputs_are_left_as_they_were(host_vae):
    latent, attributes = LATENT.clone(), dict(vars(host_vae))
    weights = copy.deepcopy(host_vae.first_stage_model.state_dict())
    run(host_vae, latent)
    assert torch.equal(latent, LATENT)
    assert vars(host_vae) == attributes
    torch.testing.assert_close(host_vae.first_stage_model.state_dict(), weights, rtol=0, atol=0)


def test_a_second_run_does_not_pack_the_weights_again(host_vae, monkeypatch):
    first = run(host_vae)
    monkeypatch.delattr(TorchMethod, "pack")
    assert torch.equal(run(host_vae), first)


def test_weight_patches_apply_to_their_own_clone_alone(host_vae, engine_calls):
    plain = run(host_vae)
    patched = copy.copy(host_vae)
    patched.patcher = host_vae.patcher.clone()
    assert patched.patcher.add_patches({"decoder.head.2.bias": ("diff", (torch.full((3,), 0.25),))})
    engine_calls.clear()
    images = run(patched)
    assert engine_calls
    assert (images - plain).max() > 0.1
    # The stock decode leaves the patch in the network that both clones share.
    assert_same_pixels(images, stock(patched))
    assert torch.equal(run(host_vae), plain)


def test_progress_reaches_the_host(host_vae, monkeypatch):
    updates = []
    monkeypatch.setattr("comfy.utils.PROGRESS_BAR_HOOK", lambda done, total, *_, **__: updates.append((done, total)))
    run(host_vae, latent_of(9, 2, 2))
    assert updates[0][0] < 33
    assert updates[-1] == (33, 33)


def test_cancel_stops_the_decode_and_the_next_one_works(host_vae):
    from comfy import model_management

    model_management.interrupt_current_processing()
    with pytest.raises(model_management.InterruptProcessingException):
        run(host_vae)
    assert_same_pixels(run(host_vae), stock(host_vae))


def test_an_unknown_vae_decodes_the_stock_way_with_one_line(unknown_vae, engine_calls, caplog):
    latent = latent_of(1, 4, 4, channels=4)[:, :, 0]
    assert torch.equal(run(unknown_vae, latent), stock(unknown_vae, latent))
    [warning] = tacit_warnings(caplog)
    assert "stock way, because it is not one of" in warning
    assert not engine_calls


def test_a_forced_route_refuses_an_unknown_vae(unknown_vae):
    with pytest.raises(RouteError, match="Use route auto"):
        run(unknown_vae, route="sm90")


def add_hook(vae):
    vae.first_stage_model.decoder.head[2].register_forward_hook(lambda module, args, output: -output)


def pad_circularly(vae):
    vae.first_stage_model.decoder.upsamples[11].resample[1].padding_mode = "circular"


def leave_unclamped(vae):
    vae.process_output = lambda image: image.add_(1).div_(2)


@pytest.mark.parametrize("alter", [add_hook, pad_circularly, leave_unclamped])
def test_another_packs_changes_are_not_ignored(host_vae, caplog, alter):
    plain = run(host_vae)
    alter(host_vae)
    images = run(host_vae)
    assert not torch.allclose(images, plain, atol=0.01)
    assert torch.equal(images, stock(host_vae))
    [warning] = tacit_warnings(caplog)
    assert "another node has changed" in warning


def run_out_of_memory(*args):
    raise torch.cuda.OutOfMemoryError


@pytest.fixture
def output_folder(comfyui, tmp_path, monkeypatch):
    monkeypatch.setattr("folder_paths.output_directory", str(tmp_path / "output"))
    return tmp_path / "output"


def test_a_budget_tiles_and_leaves_the_pixels(host_vae, caplog):
    latent = latent_of(2, 16, 16)
    with caplog.at_level("INFO"):
        images = run(host_vae, latent, vram_budget=0.004)
    assert "exact tiles" in caplog.text
    assert_same_pixels(images, stock(host_vae, latent))


def test_a_budget_that_is_too_small_names_the_minimum_and_saves_the_latent(host_vae, output_folder, engine_calls):
    with pytest.raises(InputError, match=r"at least 0\.01 GiB.*saved as .*Tacit_00001_\.latent"):
        run(host_vae, vram_budget=0.0001)
    assert torch.equal(load_latent(output_folder / "latents/Tacit_00001_.latent"), LATENT)
    assert not engine_calls


def test_when_nothing_fits_each_latent_is_saved_and_the_error_names_it(host_vae, output_folder, monkeypatch):
    import nodes

    monkeypatch.setattr(TorchMethod, "convolve", run_out_of_memory)
    latents = {"latents/Tacit_00001_.latent": LATENT, "latents/Tacit_00002_.latent": LATENT.transpose(3, 4)}
    for name, latent in latents.items():
        with pytest.raises(OutOfMemoryError, match=f"needs .* GiB.*{re.escape(str(output_folder / name))}"):
            run(host_vae, latent)
    for name, latent in latents.items():
        assert torch.equal(load_latent(output_folder / name), latent)
        assert torch.equal(nodes.LoadLatent().load(f"{name} [output]")[0]["samples"], latent)


def test_frames_that_ram_cannot_hold_are_refused_at_once(host_vae, output_folder, engine_calls, monkeypatch):
    monkeypatch.setattr("comfyui_tacit.vae.engine.memory._free_host_bytes", lambda: 1000)
    monkeypatch.delattr("comfy.ldm.wan.vae.WanVAE.decode")
    with pytest.raises(OutOfMemoryError, match=r"of RAM.*tacit decode.*saved as .*Tacit_00001_\.latent"):
        run(host_vae)
    assert not engine_calls


def test_a_damaged_vae_does_not_cost_the_latent(host_vae, output_folder):
    host_vae.first_stage_model.decoder.conv1.bias.data.fill_(torch.nan)
    with pytest.raises(DecodeError, match=r"VAE is damaged.*saved as .*Tacit_00001_\.latent"):
        run(host_vae)
    assert torch.equal(load_latent(output_folder / "latents/Tacit_00001_.latent"), LATENT)


def test_the_host_still_knows_its_own_errors(host_vae, output_folder, monkeypatch):
    from comfy.model_management import is_oom

    def decode(*_):
        raise error

    monkeypatch.setattr("comfyui_tacit.nodes.vae_decode.decode", decode)
    error = type("InterruptProcessingException", (Exception,), {})()  # As older hosts define it.
    with pytest.raises(type(error)):
        run(host_vae)
    assert not output_folder.exists()

    for error in (torch.cuda.OutOfMemoryError("full"), torch.AcceleratorError("CUDA error: out of memory")):
        with pytest.raises(type(error), match="saved as") as raised:
            run(host_vae)
        assert is_oom(raised.value)


def test_a_latent_that_cannot_be_saved_does_not_hide_the_cause(host_vae, output_folder, monkeypatch):
    monkeypatch.setattr("comfyui_tacit.vae.engine.memory._free_host_bytes", lambda: 1000)
    output_folder.touch()
    with pytest.raises(OutOfMemoryError, match=r"of RAM.*could not be saved"):
        run(host_vae)


@pytest.mark.parametrize(
    ("latent", "message"),
    [(LATENT * torch.nan, "sampler"), (latent_of(1, 2, 2, channels=48), r"Wan 2\.2")],
    ids=["nan", "48"],
)
def test_unusable_latents(host_vae, latent, message):
    with pytest.raises(InputError, match=message):
        run(host_vae, latent)


@pytest.mark.gpu("sm90")
def test_on_the_gpu_it_asks_for_its_peak_first_and_keeps_nothing(comfyui, monkeypatch):
    from comfyui_tacit.benchmarks.harness.rivals import comfyui_vae
    from comfyui_tacit.benchmarks.seeded.weights import seeded_wan21

    from support.checks import on_route

    vae, latent = comfyui_vae(seeded_wan21(), torch.device("cuda", 0), torch.bfloat16), latent_of(5, 60, 104)
    requests, request_memory = [], host.request_memory

    def recorded(device, size):
        requests.append((size, torch.cuda.memory_allocated()))
        return request_memory(device, size)

    monkeypatch.setattr(host, "request_memory", recorded)
    gc.collect()  # Or what earlier tests left may be freed during the decode.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with on_route("sm90"):
        run(vae, latent)
    [(requested, allocated_then)] = requests
    assert allocated_then == before == torch.cuda.memory_allocated()
    assert (
        torch.cuda.max_memory_allocated() - before <= requested < vae.memory_used_decode(latent.shape, torch.bfloat16)
    )


@pytest.mark.gpu("sm80")
def test_on_the_gpu_it_leaves_the_hosts_reserve_alone(comfyui, monkeypatch):
    from comfyui_tacit.benchmarks.harness.rivals import comfyui_vae
    from comfyui_tacit.benchmarks.seeded.weights import seeded_wan21

    from support.checks import on_route

    vae, latent = comfyui_vae(seeded_wan21(), torch.device("cuda", 0), torch.bfloat16), latent_of(5, 60, 104)
    expected = run(vae, latent, route="sm80")
    monkeypatch.setattr("comfy.model_management.get_free_memory", lambda *_, **both: (2**31, 0) if both else 2**31)
    monkeypatch.setattr("comfy.model_management.extra_reserved_memory", lambda: 2**30)
    gc.collect()  # Or what earlier tests left may be freed during the decode.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with on_route("sm80"):
        assert torch.equal(run(vae, latent, route="sm80"), expected)
    assert torch.cuda.max_memory_allocated() - before <= 2**30
