"""The loader: which route a card gets, the self-test, and stepping down."""

import dataclasses
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from comfyui_tacit.errors import InputError, RouteError, UnsuitedRouteError
from comfyui_tacit.kernels import routes, self_test
from comfyui_tacit.kernels.conv.layer import ConvLayer
from comfyui_tacit.kernels.conv.problem import problem_of
from comfyui_tacit.kernels.conv3d.arguments import checked_call
from comfyui_tacit.kernels.conv3d.choice import why_torch_is_faster
from comfyui_tacit.kernels.routes import open_route, trusted_route
from comfyui_tacit.kernels.runtime import compiler, launch, trust
from comfyui_tacit.kernels.runtime.card import Card
from comfyui_tacit.vae.families import wan21

from support.checks import tacit_warnings
from support.emulator import RTX_4090, EmulatedKernel, emulating, forget_routes
from support.routes import BF16, CPU, FP16, FP32, GPU

LAYERS = wan21.describe().layers
POINTWISE = ConvLayer(8, 32, 1, 1)
H100 = Card("NVIDIA H100", (9, 0), 132)


@pytest.fixture
def machine(monkeypatch):
    """Stands in for the driver and the self-test. A test sets `card`, and `faults` by (stage, route)."""

    class Machine:
        card, faults, tested = RTX_4090, {}, []

    def reach(stage, route):
        if error := Machine.faults.get((stage, route.removeprefix("conv_"))):
            raise error

    def check_known_answer(route):
        Machine.tested.append((route.name, route.device))
        time.sleep(0.01)
        reach("check", route.name)

    for module in (routes, trust):
        monkeypatch.setattr(module, "card_of", lambda device: Machine.card)
    monkeypatch.setattr(routes, "has_cudnn", lambda: True)
    monkeypatch.setattr(compiler.cupy_cuda().nvrtc, "getSupportedArchs", lambda: (61, 70, 75, 80, 86, 89, 90))
    monkeypatch.setattr(launch, "compile_all", lambda variants: [reach("compile", v.name) for v in variants])
    monkeypatch.setattr(launch, "Kernel", lambda variant, device: reach("load", variant.name))
    monkeypatch.setattr(self_test, "check_known_answer", check_known_answer)
    forget_routes()
    yield Machine
    forget_routes()


@pytest.mark.parametrize(
    ("name", "capability", "dtype", "route"),
    [
        ("NVIDIA H200", (9, 0), BF16, "sm90"),
        ("NVIDIA H200", (9, 0), FP32, "simt"),
        ("NVIDIA B200", (10, 0), BF16, "sm80"),
        ("NVIDIA GeForce RTX 5090", (12, 0), BF16, "sm80"),
        ("NVIDIA GeForce RTX 3060", (8, 6), FP16, "sm80"),
        ("NVIDIA GeForce RTX 2060", (7, 5), FP16, "sm75"),
        ("NVIDIA GeForce RTX 2060", (7, 5), BF16, "simt"),
        ("Tesla T4", (7, 5), FP16, "sm75"),
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), FP16, "simt"),
        ("NVIDIA T1000", (7, 5), FP16, "simt"),
        ("NVIDIA GeForce GTX 1080", (6, 1), FP16, "simt"),
        ("AMD Radeon RX 7900 XT [ZLUDA]", (8, 8), BF16, "simt"),
    ],
)
def test_each_card_gets_its_route_without_a_word(machine, caplog, name, capability, dtype, route):
    machine.card = Card(name, capability, 40)
    assert open_route("auto", GPU, dtype, LAYERS).name == route
    assert (machine.tested, tacit_warnings(caplog)) == ([(route, GPU)], [])


def test_tensor_cores_that_only_cudnn_reaches_are_left_to_it(machine, monkeypatch, caplog):
    machine.card = Card("Tesla V100", (7, 0), 80)
    assert open_route("auto", GPU, FP16, LAYERS).name == "torch"
    [warning] = tacit_warnings(caplog)
    assert "V100" in warning
    monkeypatch.setattr(routes, "has_cudnn", lambda: False)
    assert open_route("auto", GPU, FP16, LAYERS).name == "simt"


@pytest.mark.parametrize("stage", ["compile", "load", "check"])
@pytest.mark.parametrize("error", [RouteError("it broke"), AttributeError("it broke")], ids=["foreseen", "unforeseen"])
def test_auto_steps_down_and_says_so_once(machine, caplog, stage, error):
    machine.card, machine.faults = H100, {(stage, "sm90"): error}
    assert [open_route("auto", GPU, FP16, LAYERS).name for _ in range(3)] == ["sm80"] * 3
    [warning] = tacit_warnings(caplog)
    assert all(part in warning for part in ("route sm80", "sm90 cannot run", "it broke"))
    assert machine.tested.count(("sm90", GPU)) == (stage == "check")
    with pytest.raises(RouteError, match=r"Route sm90 cannot run.*it broke"):
        open_route("sm90", GPU, FP16, LAYERS)


def test_one_cause_that_stops_every_route_is_one_warning(machine, caplog):
    machine.faults = {("compile", "pack_weights"): RouteError("no CuPy")}
    assert open_route("auto", GPU, FP16, LAYERS).name == "torch"
    [warning] = tacit_warnings(caplog)
    assert "sm80, sm75 cannot run: no CuPy" in warning


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError(), RuntimeError("CUDA error: out of memory")], ids=repr)
def test_a_full_card_is_no_verdict(machine, error):
    machine.faults = {("check", "sm80"): error}
    with pytest.raises(torch.cuda.OutOfMemoryError):
        open_route("auto", GPU, FP16, LAYERS)
    machine.faults = {}
    assert open_route("auto", GPU, FP16, LAYERS).name == "sm80"


def test_each_device_is_tested_once_however_many_threads_ask(machine):
    devices, start = [torch.device("cuda", index % 2) for index in range(8)], threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        opened = list(pool.map(lambda device: (start.wait(), trusted_route("sm80", device, FP16))[1], devices))
    assert [route.device for route in opened] == devices
    assert sorted(device.index for _, device in machine.tested) == [0, 1]


@pytest.mark.parametrize(
    "prepare",
    [lambda route: route.prepare([POINTWISE]), lambda route: route.prepare_clip(problem_of(POINTWISE))],
    ids=["decode", "conv3d"],
)
def test_a_first_call_waits_for_one_round_of_compiling(machine, monkeypatch, prepare):
    rounds = []
    monkeypatch.setattr(launch, "compile_all", rounds.append)
    route = routes.first_ready("auto", GPU, FP16, prepare)
    assert (
        rounds[0] == set().union(*rounds) >= route.variants_for(map(route.method, [POINTWISE, route.self_test_layer]))
    )


def test_a_kernel_that_only_one_caller_needs_is_no_verdict(machine, monkeypatch):
    def compile_all(variants):
        if any(("TAPS", 1) in variant.defines for variant in variants):
            raise RouteError("it broke")

    monkeypatch.setattr(launch, "compile_all", compile_all)
    with pytest.raises(RouteError, match="it broke"):
        open_route("sm80", GPU, FP16, [POINTWISE])
    assert open_route("sm80", GPU, FP16, [ConvLayer(8, 32, 3, 3)]).name == "sm80"


def test_a_skipped_route_is_never_touched(machine, monkeypatch):
    monkeypatch.setenv("TACIT_SKIP_ROUTES", "sm90, SM80")
    assert open_route("auto", GPU, FP16, LAYERS).name == "sm75"
    assert machine.tested == [("sm75", GPU)]


def test_a_misspelt_route_to_skip_is_pointed_out(machine, monkeypatch, caplog):
    monkeypatch.setenv("TACIT_SKIP_ROUTES", "sm90,sm_80")
    assert open_route("auto", GPU, FP16, LAYERS).name == "sm80"
    assert tacit_warnings(caplog) == ["[Tacit] TACIT_SKIP_ROUTES cannot skip 'sm_80'. It takes sm90, sm80, sm75, simt."]


@pytest.mark.parametrize(
    ("name", "dtype", "layer", "reason"),
    [
        ("sm90", FP16, LAYERS[0], r"Hopper card.*RTX 4090"),
        ("sm75", BF16, LAYERS[0], "float16, not torch.bfloat16"),
        ("sm80", FP16, ConvLayer(8, 8, 4, 3), "4x3x3"),
        ("sm80", FP16, ConvLayer(8, 8, 3, 1, frame_split=4), "at most 2"),
        ("sm80", FP16, ConvLayer(8, 8, 1, 1, upsample=True), "upsampling"),
    ],
)
def test_a_forced_route_says_why_it_cannot_serve(machine, name, dtype, layer, reason):
    with pytest.raises(UnsuitedRouteError, match=reason):
        open_route(name, GPU, dtype, [layer])


def test_kernels_need_a_card():
    with pytest.raises(UnsuitedRouteError, match="NVIDIA card, and cpu"):
        open_route("simt", CPU, FP32, LAYERS)


def test_an_unknown_route_lists_the_known_ones():
    with pytest.raises(InputError, match="auto, sm90, sm80, sm75, simt, torch"):
        open_route("fastest", CPU, FP32, LAYERS)


@pytest.mark.parametrize(("name", "dtype"), [("sm80", BF16), ("sm75", FP16), ("simt", FP32), ("simt", BF16)], ids=str)
def test_the_real_self_test_passes_a_right_kernel_and_leaves_the_seed_alone(name, dtype):
    state = torch.get_rng_state()
    with emulating(self_test=True):
        assert trusted_route(name, CPU, dtype).name == name
    assert torch.equal(torch.get_rng_state(), state)


def miscompiled(variant, right, wrong):
    header = variant.headers["axis.cuh"]
    assert right in header
    return dataclasses.replace(variant, generated_headers=(("axis.cuh", header.replace(right, wrong)),))


ZERO_TEST = "u32(position) >= u32(input)"
# A laxer test would read past the frame, which breaks the GPU for every later test.
TOO_EAGER = "u32(position) >= u32(input - 1)"


def test_the_real_self_test_catches_a_wrong_border(monkeypatch):
    def launch_wrong(kernel, *arguments):
        kernel._variant = miscompiled(kernel._variant, ZERO_TEST, TOO_EAGER)
        real_launch(kernel, *arguments)

    real_launch = EmulatedKernel.launch
    monkeypatch.setattr(EmulatedKernel, "launch", launch_wrong)
    with emulating(self_test=True), pytest.raises(RouteError, match=r"self-test got \d+ of \d+ values wrong"):
        trusted_route("simt", CPU, FP32)


@pytest.mark.gpu("sm80")
@pytest.mark.parametrize("fault", ["does not compile", "does not load", "is wrong"])
def test_stepping_down_on_a_real_card(monkeypatch, caplog, fault):
    route_class = routes.KERNEL_ROUTES["sm80"]
    spoil = {
        "does not compile": lambda variant: miscompiled(variant, ZERO_TEST, "nonsense"),
        "does not load": lambda variant: dataclasses.replace(variant, shared_bytes=2**20),
        "is wrong": lambda variant: miscompiled(variant, ZERO_TEST, TOO_EAGER),
    }[fault]
    real_variant = route_class.variant
    monkeypatch.setattr(route_class, "variant", lambda route, tile: spoil(real_variant(route, tile)))
    monkeypatch.setenv("TACIT_SKIP_ROUTES", "sm90")
    forget_routes()
    try:
        assert open_route("auto", GPU, FP16, []).name == "sm75"
    finally:
        forget_routes()
    [warning] = tacit_warnings(caplog)
    assert {"does not compile": "not compile", "does not load": "not load", "is wrong": "values wrong"}[
        fault
    ] in warning


@pytest.mark.gpu("sm80")
def test_ptx_serves_a_card_newer_than_nvrtc(monkeypatch):
    monkeypatch.setattr(compiler.cupy_cuda().nvrtc, "getSupportedArchs", lambda: (75, 80))
    forget_routes()
    try:
        targets = [trusted_route(name, GPU, FP16).target.architecture for name in ("sm80", "simt")]
    finally:
        forget_routes()
    assert targets == ["compute_80" if torch.cuda.get_device_capability() > (8, 0) else "sm_80"] * 2


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options", "reason"),
    [
        ((1, 192, 8, 120, 208), (192, 192, 3, 3, 3), {}, None),
        ((1, 192, 8, 120, 208), (192, 48, 3, 3, 3), {"groups": 4}, None),
        ((1, 64, 4, 32, 32), (64, 64, 3, 3, 3), {}, "too small"),
        ((1, 256, 8, 512, 512), (256, 256, 1, 3, 3), {}, "2-D"),
        ((1, 3, 64, 720, 1280), (96, 3, 3, 3, 3), {}, "tile empty"),
        ((256, 384, 4, 4, 4), (384, 384, 3, 3, 3), {}, "tile empty"),
        ((1, 192, 8, 256, 256), (192, 192, 3, 3, 3), {"stride": 2}, "stride or dilation"),
    ],
)
def test_what_auto_leaves_to_cudnn(x_shape, weight_shape, options, reason):
    x, weight = (torch.empty(shape, device="meta", dtype=FP16) for shape in (x_shape, weight_shape))
    defaults = {"stride": 1, "padding": 1, "dilation": 1, "groups": 1, "padding_mode": "zeros"}
    found = why_torch_is_faster(checked_call(x, weight, None, **defaults | options).problem, RTX_4090, FP16)
    assert reason in found if reason else found is None
