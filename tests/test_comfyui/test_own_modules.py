"""The decode nodes with VAEs that the engine does not run, but which have conv3d."""

import pytest
import torch

from comfyui_tacit import NODE_CLASS_MAPPINGS
from comfyui_tacit.comfyui.safe_clones import safe_vae
from comfyui_tacit.errors import RouteError
from comfyui_tacit.kernels.conv.kernel_route import KernelRoute
from comfyui_tacit.kernels.runtime.launch import launch_counts

from support.checks import assert_same_pixels, on_route, tacit_warnings
from support.emulator import emulating
from support.faults import failing_cublas
from support.host_families import FAMILIES, narrow_vae
from support.models import CPU, latent_of, seeded_like
from support.routes import FP32, GPU

LATENT = latent_of(2, 3, 4, channels=4)
FAMILIES_OFF_THE_ENGINE = ["HunyuanVideo", "CogVideoX", "Mochi", "Cosmos"]
pytestmark = pytest.mark.usefixtures("comfyui")


class NeverSeen(torch.nn.Module):
    gain = 1.0

    def __init__(self):
        from comfy.ops import disable_weight_init as ops

        super().__init__()
        self.first, self.mix = ops.Conv3d(4, 8, 3, padding=1), ops.Linear(8, 8)
        self.last = ops.Conv3d(8, 3, 3, padding=1, padding_mode="replicate")
        self.encoder = ops.Conv3d(3, 4, 1)
        self.load_state_dict(seeded_like(self))

    def decode(self, latent):
        # With `autopad` the host cuts the weight to the frames that there are.
        hidden = self.first(latent, autopad="causal_zero")
        return self.gain * self.last(self.mix(hidden.movedim(1, -1)).movedim(-1, 1).contiguous())

    def encode(self, pixels):
        return self.encoder(pixels)


@pytest.fixture(autouse=True)
def _as_on_the_hosts_worker():
    with torch.inference_mode():
        yield


@pytest.fixture
def vae():
    """A real `comfy.sd.VAE`, beside which a forced route runs in the emulator."""
    from comfy.model_patcher import ModelPatcher
    from comfy.sd import VAE

    vae = VAE({})
    vae.first_stage_model, vae.latent_dim, vae.upscale_ratio, vae.downscale_ratio = NeverSeen(), 3, 1, 1
    vae.device, vae.output_device, vae.vae_dtype = CPU, CPU, FP32
    vae.patcher = ModelPatcher(vae.first_stage_model, CPU, CPU)
    with emulating():
        yield vae


def tacit_node(vae, latent=LATENT, **options):
    return NODE_CLASS_MAPPINGS["TacitVAEDecode"]().decode({"samples": latent}, vae, **options)[0]


def accelerated(vae, route="simt", **options):
    return NODE_CLASS_MAPPINGS["TacitAccelerateVAE"]().accelerate(vae, route, **options)[0]


def whole(vae):
    return vae.decode(LATENT).flatten(0, 1)


def tiled(vae):
    return vae.decode_tiled(latent_of(3, 3, 4, channels=4), tile_x=2, tile_y=2, overlap=1)


def network_itself(vae):
    return vae.first_stage_model.decode(LATENT)


def test_a_forced_route_runs_its_convolutions_and_one_line_says_so(vae, caplog):
    with on_route("simt"):
        images = tacit_node(vae, route="simt")
    assert_same_pixels(images, whole(vae))
    [line] = tacit_warnings(caplog)
    assert "its own modules, because it is not one of" in line
    assert line.endswith("conv3d calls: 2 on route simt.")


@pytest.mark.parametrize(("route", "words"), [("auto", "2 on route torch"), ("torch", "the stock way")])
def test_on_the_cpu_the_bits_are_stocks(vae, caplog, route, words):
    assert torch.equal(tacit_node(vae, route=route), whole(vae))
    [line] = tacit_warnings(caplog)
    assert words in line


@pytest.mark.parametrize(
    "decode",
    [tacit_node, lambda vae, **options: whole(accelerated(vae, "auto", **options))],
    ids=["ours", "stock node"],
)
def test_winograd_has_no_effect_and_one_line_says_so(vae, caplog, decode):
    assert torch.equal(decode(vae, algorithm="winograd"), whole(vae))
    assert sum("winograd has no effect" in line for line in tacit_warnings(caplog)) == 1


def test_one_of_the_hosts_own_families_decodes_on_the_kernels():
    vae, latent = narrow_vae("CogVideoX"), latent_of(1, 1, 2)
    with emulating(), on_route("simt"):
        images = tacit_node(vae, latent, route="simt")
    assert_same_pixels(images, vae.decode(latent)[0])


def test_the_video_node_runs_them_too(vae, tmp_path, monkeypatch):
    monkeypatch.setattr("folder_paths.output_directory", str(tmp_path))
    with on_route("simt"):
        NODE_CLASS_MAPPINGS["TacitDecodeToVideo"]().save({"samples": LATENT[..., :2, :]}, vae, 16, "a", route="simt")
    assert list(tmp_path.glob("a_*.mp4"))


@pytest.mark.parametrize("decode", [whole, tiled, network_itself])
def test_every_way_of_decoding_the_copy_uses_the_kernels_and_the_input_never_does(vae, caplog, decode):
    with on_route("simt"):
        images = decode(accelerated(vae))
    assert len(tacit_warnings(caplog)) == 1
    before = launch_counts.copy()
    assert_same_pixels(images, decode(vae))
    assert launch_counts == before


def test_encoding_is_untouched(vae):
    pixels, before = torch.rand(2, 4, 4, 3), launch_counts.copy()
    assert torch.equal(accelerated(vae).encode(pixels), vae.encode(pixels))
    assert launch_counts == before


def test_patches_and_later_settings_of_the_network_hold(vae):
    plain = whole(vae)
    vae.patcher = vae.patcher.clone()
    assert vae.patcher.add_patches({"last.bias": ("diff", (torch.full((3,), 0.25),))})
    copy = accelerated(vae)
    with on_route("simt"):
        images = whole(copy)
    assert (images - plain).max() > 0.1
    assert_same_pixels(images, whole(vae))
    before = network_itself(copy)
    copy.first_stage_model.gain = 2.0
    assert torch.equal(network_itself(copy), 2 * before)


def test_the_hosts_direct_call_of_cudnn_is_served(vae, monkeypatch):
    vae.vae_dtype = torch.bfloat16
    vae.first_stage_model.to(torch.bfloat16)
    vae.first_stage_model.last.padding_mode = "zeros"  # That call knows no other.
    expected = whole(vae)
    monkeypatch.setattr("comfy.ops.NVIDIA_MEMORY_CONV_BUG_WORKAROUND", True)
    with on_route("sm80"):
        assert_same_pixels(tacit_node(vae, route="sm80"), expected, 0.02)


def test_a_route_that_cannot_run_says_why_and_before_sampling(vae):
    for use in (accelerated, tacit_node):
        with pytest.raises(RouteError, match="Route sm90 cannot run: it needs a Hopper card"):
            use(vae, route="sm90")


def wrap_decode(vae):
    inner = vae.decode
    vae.decode = lambda latent: 1 - inner(latent)


def mark_as_compiled(vae):
    vae.first_stage_model.last._compiled_call_impl = vae.first_stage_model.last._call_impl


@pytest.mark.parametrize("alter", [wrap_decode, mark_as_compiled])
def test_a_vae_whose_calls_a_copy_could_not_reach_passes_through(vae, alter):
    alter(vae)
    assert accelerated(vae, "auto") is vae
    with pytest.raises(RouteError, match="Use route auto"):
        accelerated(vae)


def test_running_out_of_memory_reaches_the_hosts_tiled_fallback(vae, monkeypatch, caplog):
    convolve_clip = KernelRoute.convolve_clip

    def fail_once(*args):
        monkeypatch.setattr(KernelRoute, "convolve_clip", convolve_clip)
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(KernelRoute, "convolve_clip", fail_once)
    latent = latent_of(3, 3, 4, channels=4)
    with on_route("simt"):
        images = tacit_node(vae, latent, route="simt")
    assert "retrying with tiled" in caplog.text
    assert_same_pixels(images, vae.decode(latent)[0])


def test_cancel_stops_the_decode_and_leaves_no_mode_behind(vae):
    from comfy import model_management

    model_management.interrupt_current_processing()
    with pytest.raises(model_management.InterruptProcessingException):
        tacit_node(vae, route="simt")
    assert not torch._C._len_torch_function_stack()


@pytest.mark.parametrize("decode", [whole, lambda vae: tacit_node(vae, route="simt")], ids=["stock node", "ours"])
@pytest.mark.parametrize("safe_first", [True, False])
def test_it_composes_with_safe_gemm(vae, safe_first, decode):
    expected = whole(vae)
    both = accelerated(safe_vae(vae, "auto")) if safe_first else safe_vae(accelerated(vae), "auto")
    with failing_cublas(convolutions=True) as refused, on_route("simt"):
        assert_same_pixels(decode(both), expected)
    assert refused


def error_of(images, exact):
    return (images.double() - exact.double()).square().mean().sqrt().item()


@pytest.mark.parametrize("route", [pytest.param(name, marks=pytest.mark.gpu(name)) for name in ("sm90", "sm80")])
@pytest.mark.parametrize("name", FAMILIES_OFF_THE_ENGINE)
def test_on_the_gpu_the_error_is_no_larger_than_stocks(monkeypatch, name, route):
    # With no dtype given, the host chooses as it does for a user.
    dtype = narrow_vae(name, GPU, None).vae_dtype
    vae, wide = narrow_vae(name, GPU, dtype), narrow_vae(name, GPU, FP32)
    # Rounding the weights costs both alike, and would hide a difference between them.
    wide.first_stage_model.load_state_dict(vae.first_stage_model.state_dict())
    latent = latent_of(3, 12, 16, batch=2, channels=FAMILIES[name].latent_channels).to(dtype).float()
    stock = vae.decode(latent).flatten(0, 1)
    with on_route(route):
        ours = tacit_node(vae, latent, route=route)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", False)
    exact = wide.decode(latent).flatten(0, 1)
    our_error, stock_error = error_of(ours, exact), error_of(stock, exact)
    print(f"{name}, {route}, {dtype}: RMS error {our_error:.3e}, and stock's {stock_error:.3e}")
    assert stock_error < 0.1 * exact.std(), "beside so large an error, any result would pass"
    # No slack is needed: stock rounds each sum before it adds the bias, and again after.
    assert our_error <= stock_error
