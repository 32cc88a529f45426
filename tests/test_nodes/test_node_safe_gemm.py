"""The three Safe GEMM nodes on ComfyUI's own SD 1.5 classes, and TACIT_SAFE_GEMM."""

import gc
import logging
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch

from comfyui_tacit import NODE_CLASS_MAPPINGS
from comfyui_tacit.benchmarks.seeded.sd15_stages import STAGES, build, output_of, protected
from comfyui_tacit.comfyui import safe_clones
from comfyui_tacit.comfyui.safe_prompts import protect_if_asked
from comfyui_tacit.errors import InputError, RouteError
from comfyui_tacit.kernels.safe_gemm.guard import Guard

from support import sd15
from support.checks import assert_same_pixels, tacit_warnings
from support.emulator import emulating
from support.faults import failing_cublas, routes_taken
from support.models import latent_of
from support.node_calls import widget_defaults
from support.routes import BF16, CPU, FP32, GPU
from support.torch_calls import source

pytestmark = pytest.mark.usefixtures("comfyui")
ONES = torch.ones(4, 4)


def assert_close(result, expected, tolerance=1e-4):
    assert (result - expected).norm() <= tolerance * expected.norm()


def modes_on():
    return torch._C._len_torch_function_stack()


@pytest.mark.parametrize("stage", STAGES)
def test_the_declaration_and_routes_that_cannot_run(stage):
    node = NODE_CLASS_MAPPINGS[f"TacitSafeGEMM{stage}"]
    assert widget_defaults(node) == {"route": "auto"}
    assert node.RETURN_TYPES == (node.INPUT_TYPES()["required"][stage.lower()][0],) == (stage.upper(),)
    stock = build(stage, CPU)
    with pytest.raises(RouteError, match="Route sm90 cannot run"):
        protected(stage, stock, route="sm90")
    with pytest.raises(InputError, match="There is no route"):
        protected(stage, stock, route="fast")


def test_with_cublas_broken_stock_fails_and_the_clones_match_a_healthy_run():
    healthy = sd15.run_healthy(CPU)
    with failing_cublas(convolutions=True):
        broken = sd15.run_broken(CPU)
    sd15.assert_as_close_to_fp32(broken, healthy)
    assert all(broken[stage]["routes"] == ["gather"] for stage in STAGES)


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
@pytest.mark.parametrize("stage", STAGES)
def test_on_a_healthy_machine_the_bits_are_the_same(stage, device):
    stock = build(stage, device)
    expected = output_of(stage, stock)
    assert expected.std() > 0.05
    # Forcing torch turns the mode on.
    for route in ("auto", "torch"):
        clone = protected(stage, stock, route=route)
        with routes_taken() as routes:
            assert torch.equal(output_of(stage, clone), expected), route
        assert routes <= ({"torch"} if route == "torch" else set())


@pytest.mark.parametrize("stage", ["CLIP", "Model"])
def test_a_failure_that_the_self_test_misses_is_recovered_from_and_a_later_node_overrides_the_route(stage):
    stock = build(stage, CPU)
    expected = output_of(stage, stock)
    forced = protected(stage, stock, route="torch")
    with failing_cublas(lambda call: any(operand.shape[-2:-1] in [(77,), (154,)] for operand in call.operands)):
        with pytest.raises(RouteError, match="Route torch cannot run"):
            output_of(stage, forced)
        assert_close(output_of(stage, protected(stage, forced)), expected)


def test_the_mode_is_off_until_a_call_fails_and_then_stays_on():
    guard, modes = Guard("auto", CPU, FP32), []

    def multiply(side):
        modes.append(modes_on())
        return torch.ones(side, side) @ torch.ones(side, side)

    with failing_cublas(lambda call: len(call.operands[0]) == 5):
        with pytest.raises(RuntimeError, match="negative dimension"):
            guard.run(CPU, multiply, -1)
        for side in (4, 5, 4):
            assert (guard.run(CPU, multiply, side) == side).all()
    assert modes == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("sizes", "dtype", "on"),
    [((320, 4), BF16, 0), ((1537, 1536), BF16, 1), ((1537, 1536), FP32, 0), ((72, 64), torch.float8_e4m3fn, 1)],
)
def test_a_layer_that_merits_padding_turns_the_mode_on(sizes, dtype, on):
    layer = torch.nn.Linear(*sizes, device="meta").to(dtype)
    assert safe_clones._guard(layer, "auto", CPU, FP32 if dtype == FP32 else BF16).run(CPU, modes_on) == on


def test_forced_tensor_cores_leave_a_models_fp32_products_to_auto():
    with emulating():
        guard = Guard("sm80", CPU, BF16)
        with routes_taken() as routes:
            assert (guard.run(CPU, lambda: (ONES @ ONES).to(BF16) @ ONES.to(BF16)) == 16).all()
    assert routes == {"sm80"}


@pytest.mark.parametrize("route", ["padded", "simt"])
@pytest.mark.parametrize("elsewhere", [torch.float64, torch.complex64, torch.int64, "meta"], ids=str)
def test_a_forced_route_leaves_other_dtypes_and_devices_to_auto(route, elsewhere):
    other = ONES.to(elsewhere)
    with emulating():
        assert Guard(route, CPU, FP32).run(CPU, torch.matmul, other, other).shape == (4, 4)


def with_lora(stage, thing):
    from comfy.lora import load_lora

    clone = thing.clone()
    patcher, r = clone.patcher if stage == "CLIP" else clone, source(CPU, FP32)
    weights = {
        key: w for key, w in patcher.model.state_dict().items() if key.endswith(("v_proj.weight", "to_v.weight"))
    }
    lora = {f"{key}.lora_up.weight": r(len(weight), 4) / 4 for key, weight in weights.items()}
    lora |= {f"{key}.lora_down.weight": r(4, weight.shape[1]) / 4 for key, weight in weights.items()}
    assert clone.add_patches(load_lora(lora, {key: key for key in weights}))
    return clone


@pytest.mark.parametrize("stage", ["CLIP", "Model"])
@pytest.mark.parametrize("order", ["LoRA first", "LoRA last", "offloaded"])
def test_a_lora_is_applied_although_the_host_hides_its_failure(monkeypatch, stage, order):
    from comfy.model_patcher import ModelPatcher

    stock = build(stage, CPU)
    plain, expected = output_of(stage, stock), output_of(stage, with_lora(stage, stock))
    assert (plain - expected).norm() > 0.03 * expected.norm()
    if order == "offloaded":
        load = ModelPatcher.load
        monkeypatch.setattr(ModelPatcher, "load", lambda self, device, **_: load(self, device, lowvram_model_memory=1))
        stock = build(stage, CPU)
    with failing_cublas():
        if order == "LoRA first":
            clone = protected(stage, with_lora(stage, stock))
        else:
            clone = with_lora(stage, protected(stage, stock))
        # The text encoder's merged weights are rounded to fp16.
        assert_close(output_of(stage, clone), expected, 2e-3)
    assert bool((clone.patcher if stage == "CLIP" else clone).model.lowvram_patch_counter) == (order == "offloaded")
    assert torch.equal(output_of(stage, stock), plain)


def test_a_clone_with_a_network_of_its_own_encodes_with_that_network():
    clip, other = protected("CLIP", build("CLIP", CPU)), build("CLIP", CPU)
    patcher = clip.patcher.clone(model_override=other.patcher.get_clone_model_override())
    assert patcher.get_model_object("encode_token_weights").call.__self__ is other.cond_stage_model


def test_a_dropped_clone_is_freed_without_the_garbage_collector():
    stock = build("Model", CPU)
    gc.disable()
    try:
        dropped = weakref.ref(protected("Model", stock))
        assert dropped() is None
    finally:
        gc.enable()


def test_the_vae_also_encodes_and_tiles():
    stock, pixels = build("VAE", CPU), torch.rand(1, 16, 16, 3)

    @torch.inference_mode()
    def round_trips(vae):
        torch.manual_seed(0)
        return torch.cat([vae.decode(vae.encode(pixels)), vae.decode_tiled(vae.encode_tiled(pixels))])

    expected = round_trips(stock)
    with failing_cublas(convolutions=True):
        assert_close(round_trips(protected("VAE", stock)), expected, 1e-3)


@pytest.mark.parametrize("safe_first", [True, False])
def test_a_safe_vae_is_still_accelerated(host_vae, engine_calls, safe_first):
    def accelerated(vae):
        return NODE_CLASS_MAPPINGS["TacitAccelerateVAE"]().accelerate(vae)[0]

    latent = latent_of(1, 2, 2)
    vae = accelerated(protected("VAE", host_vae)) if safe_first else protected("VAE", accelerated(host_vae))
    with torch.inference_mode():
        expected = host_vae.decode(latent)
        with failing_cublas(convolutions=True):
            assert_same_pixels(vae.decode(latent), expected)
            assert vae.encode(expected[0]).shape == latent.shape
    assert engine_calls


@pytest.mark.parametrize("kind", ["fp8", "fp8 weights", "int8"])
def test_the_hosts_quantised_layers_are_served(caplog, kind):
    from comfy.ops import fp8_ops
    from comfy.quant_ops import QuantizedTensor

    r = source(CPU, FP32)
    x, weight, bias = r(2, 5, 72), r(24, 72), r(24)
    if kind == "fp8":
        layer = fp8_ops.Linear(72, 24)
        layer.weight, layer.bias = (torch.nn.Parameter(t, False) for t in (weight.to(torch.float8_e4m3fn), bias))
    else:
        stored = QuantizedTensor.from_float(weight, "TensorWiseINT8Layout" if kind == "int8" else "TensorCoreFP8Layout")

        def layer(x):
            return torch.nn.functional.linear(x, stored, bias)

    with torch.inference_mode():
        expected = layer(x.clone())
        caplog.clear()
        with failing_cublas() as refused, caplog.at_level(logging.INFO):
            result = Guard("auto", CPU, FP32).run(CPU, layer, x.clone())
    # Without its own kernel, an int8 layer leaves its input unrounded.
    assert_close(result, expected, 0.02 if kind == "int8" else 1e-4)
    assert any("scaled_mm" in call.name for call in refused) == (kind == "fp8")
    assert {record.name for record in caplog.records} == {"comfyui_tacit"}


@pytest.mark.parametrize(
    ("value", "on", "warned"), [("1", 1, 0), ("True ", 1, 0), ("0", 0, 0), ("", 0, 0), ("2", 0, 1)]
)
def test_the_environment_variable_protects_whole_prompts(monkeypatch, caplog, value, on, warned):
    class PromptExecutor:
        def execute(self):
            return modes_on()

    monkeypatch.setitem(sys.modules, "execution", SimpleNamespace(PromptExecutor=PromptExecutor))
    monkeypatch.setenv("TACIT_SAFE_GEMM", value)
    protect_if_asked()
    assert (PromptExecutor().execute(), len(tacit_warnings(caplog))) == (on, warned)
