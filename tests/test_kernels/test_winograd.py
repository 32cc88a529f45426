"""The Winograd algorithm: its kernels against float64, the planner's choice, and whole decodes."""

import dataclasses
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from comfyui_tacit import Autoencoder
from comfyui_tacit.benchmarks.budget import allocator_capped_at
from comfyui_tacit.benchmarks.harness.measure import empty_the_gpu, error_against
from comfyui_tacit.benchmarks.seeded.weights import seeded_wan21, seeded_wan22, seeded_weights
from comfyui_tacit.demo.files import LATENT_FILE, VAE_FILE
from comfyui_tacit.errors import InputError, RouteError
from comfyui_tacit.files.latent_file import load_latent
from comfyui_tacit.kernels.conv import attention, winograd
from comfyui_tacit.kernels.conv.arithmetic import DIRECT, Arithmetic
from comfyui_tacit.kernels.conv.layer import MAX_FRAMES, ConvLayer, new_output
from comfyui_tacit.kernels.conv.method import ConvCall
from comfyui_tacit.kernels.conv.torch_route import TorchMethod
from comfyui_tacit.kernels.conv.winograd import Winograd, WinogradMethod
from comfyui_tacit.kernels.conv.winograd_transforms import ALONG_TIME, IN_SPACE, WIDE_ALONG_TIME
from comfyui_tacit.kernels.routes import KERNEL_ROUTES, trusted_route, trusted_winograd
from comfyui_tacit.kernels.runtime.card import Card
from comfyui_tacit.vae.budget import GIB
from comfyui_tacit.vae.checkpoint import Checkpoint
from comfyui_tacit.vae.families import hunyuan15, ltx, wan21, wan22
from comfyui_tacit.vae.planner import cost
from comfyui_tacit.vae.planner.plan import Planner, planner_for
from comfyui_tacit.vae.planner.program import fastest_program, program_of

from support.accuracy import assert_no_worse_than_stock
from support.checks import by_winograd, in_tiles_of, poisoned_allocations, tacit_warnings
from support.emulator import RTX_4090, emulating
from support.fused_conv import check, layers, random_problem
from support.models import (
    CPU,
    EVERY_LTX_BLOCK,
    NARROW_HUNYUAN_15,
    job_of,
    latent_for,
    latent_of,
    model_of,
    seeded_model,
)
from support.plans import Layout, compute_nothing, cuts_of, planned_as
from support.routes import BF16, GPU, GPU_WAYS, WAYS, opened


def on_tensor_cores(ways):
    return [way for way in ways if way.values[0].name not in ("torch", "simt") and not way.values[0].card]


EVERYWHERE = pytest.mark.parametrize("way", on_tensor_cores(WAYS), indirect=True)
IN_BF16 = [way for way in on_tensor_cores(WAYS) if way.values[0].dtype == BF16]
ON_GPU_IN_BF16 = pytest.mark.parametrize("way", [way for way in IN_BF16 if way in GPU_WAYS], indirect=True)


@pytest.fixture
def in_every_layer(monkeypatch):
    """It would not pay in narrow layers."""
    monkeypatch.setattr(cost, "_WINOGRAD_SHARE", 1e9)
    planner_for.cache_clear()
    yield
    planner_for.cache_clear()


@EVERYWHERE
def test_random_layers_in_several_bands(way):
    examples, in_channels, out_channels, side, most_frames = (
        (8, 70, 70, 9, 2) if way.is_emulated else (50, 200, 400, 40, MAX_FRAMES)
    )
    fast = trusted_winograd(opened(way, []))

    @settings(max_examples=examples)
    @given(layers(in_channels, out_channels).filter(winograd.serves), st.tuples(*[st.integers(1, side)] * 2), st.data())
    def run(layer, size, data):
        history, frames = layer.time_taps - 1, data.draw(st.integers(1, most_frames))
        history = data.draw(st.integers(0, history)) if layer.padding_mode == "zeros" else history
        edges = [sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size]
        part = data.draw(st.sampled_from([None, [range(*pair) for pair in edges]]))
        band_bytes = data.draw(st.sampled_from([2**29, 2**17 * frames]))
        options = data.draw(st.booleans()), data.draw(st.booleans())
        check(fast.route, layer, size, history, frames, *options, part, fast, band_bytes=band_bytes)

    run()


@pytest.fixture(params=[ALONG_TIME, WIDE_ALONG_TIME], ids=["4x4", "4x6"])
def along_time(request, way):
    """The arithmetic with which a layer takes those tiles."""
    if (is_wide := request.param == WIDE_ALONG_TIME) and way.dtype != BF16:
        pytest.skip("only a bf16 network takes wide tiles")
    with in_tiles_of(request.param):
        yield Arithmetic(fp16_operands=is_wide)


@EVERYWHERE
@pytest.mark.parametrize(
    ("layer", "history", "frames", "part"),
    [
        (ConvLayer(20, 36, 3, 3, norm=True), 0, 3, None),
        (ConvLayer(70, 12, 3, 3, norm=True, fp16_normed=True, padding_mode="reflect"), 1, 5, None),
        (ConvLayer(9, 20, 3, 3, frame_split=2, pixel_split=2), 2, 8, (range(1, 4), range(2, 9))),
    ],
)
def test_tiles_along_time_in_several_bands(way, along_time, layer, history, frames, part):
    fast = trusted_winograd(opened(way, []))
    check(fast.route, layer, (5, 10), history, frames, True, True, part, fast, along_time, band_bytes=2**17)


@pytest.mark.parametrize("way", on_tensor_cores(GPU_WAYS), indirect=True)
@pytest.mark.parametrize("channels", [(64, 256), (136, 320), (64, 376)], ids=str)
def test_every_width_of_the_product_through_many_tiles(way, along_time, channels):
    fast = trusted_winograd(opened(way, []))
    check(fast.route, ConvLayer(*channels, 3, 3, norm=True), (51, 70), 2, 4, True, False, None, fast, along_time)


@pytest.mark.parametrize("way", on_tensor_cores(GPU_WAYS), indirect=True)
def test_the_widest_layer_that_it_serves(way):
    layer, fast = ConvLayer(256, 1024, 3, 3, norm=True), trusted_winograd(opened(way, []))
    assert winograd.serves(layer)
    assert not winograd.serves(dataclasses.replace(layer, out_channels=1032))
    check(fast.route, layer, (45, 70), history=1, frames=4, with_residual=True, in_place=True, winograd=fast)


@EVERYWHERE
def test_zeros_come_before_a_clip_that_reflects_at_its_sides(way):
    layer, fast = ConvLayer(24, 16, 3, 3, padding_mode="reflect"), trusted_winograd(opened(way, []))
    check(fast.route, layer, (5, 6), history=0, frames=3, with_residual=False, winograd=fast)


def assert_stays_flat(way, length, arithmetic):
    layer, fast = ConvLayer(24, 16, 3, 3, norm=True, padding_mode="replicate"), trusted_winograd(opened(way, []))
    method = fast.method(layer, arithmetic)
    weights, history, frames, _ = random_problem(fast.route, layer, (1, 1), 2, length, with_residual=False)
    history, frames = ([pixel.repeat(7, 9, 1) for pixel in part] for part in (history, frames))
    scratch = torch.empty(method.winograd_bytes(7, 9, length, 3), dtype=torch.uint8, device=way.device)
    with poisoned_allocations():
        output = new_output(layer, frames)
    method.pack(weights).convolve(ConvCall(history, frames, [], output, workspace=scratch))
    for frame in output.raw + output.normed:
        assert frame.float().std() > 0.1
        assert torch.equal(frame, frame[:1, :1].expand_as(frame))


@EVERYWHERE
def test_a_flat_frame_stays_exactly_flat(way):
    with in_tiles_of(IN_SPACE):
        assert_stays_flat(way, 1, DIRECT)


@EVERYWHERE
def test_so_do_flat_frames_in_tiles_along_time(way, along_time):
    assert_stays_flat(way, 4, along_time)


@EVERYWHERE
def test_a_picture_that_stands_still_does_not_flicker_within_a_tile_along_time(way, along_time):
    layer, fast = ConvLayer(24, 16, 3, 3), trusted_winograd(opened(way, []))
    weights, _, still, _ = random_problem(fast.route, layer, (3, 6), 0, 1, with_residual=False)
    method = fast.method(layer, along_time)
    scratch = torch.empty(method.winograd_bytes(3, 6, 4, 3), dtype=torch.uint8, device=way.device)
    with poisoned_allocations():
        output = new_output(layer, still * 4)
    method.pack(weights).convolve(ConvCall(still * 2, still * 4, [], output, workspace=scratch))
    assert output.raw[0].float().std() > 0.1
    assert all(torch.equal(frame, output.raw[0]) for frame in output.raw)


def test_the_self_test_passes_and_catches_a_transform_that_writes_nothing(monkeypatch):
    with emulating(self_test=True):
        route = trusted_route("sm80", CPU, BF16)
        trusted_winograd(route)
        trusted_winograd.forget()
        monkeypatch.setattr(WinogradMethod, "convolve", lambda *args: [frame.zero_() for frame in args[-1].output.raw])
        with pytest.raises(RouteError, match="self-test got"):
            trusted_winograd(route)


@pytest.mark.parametrize("family", [EVERY_LTX_BLOCK, NARROW_HUNYUAN_15, wan22.describe(4)], ids=lambda f: f.family)
@pytest.mark.parametrize("way", on_tensor_cores(GPU_WAYS), indirect=True)
def test_tiles_and_windows_agree_with_the_direct_algorithm(in_every_layer, family, way):
    model = seeded_model(family, way.device, way.dtype)
    latent = latent_for(model, 5, 7, 9)
    exact = job_of(seeded_model(family), latent).collect(CPU)
    layout = Layout((cuts_of(family)[-1],), ((1, 1), (2, 3)), window=7, winograd_frames=4)
    with by_winograd(way.name), planned_as(layout), poisoned_allocations():
        error = error_against(exact, job_of(model, latent, way.name, algorithm="winograd").collect(CPU))
    assert error.worst_frame < 0.02
    assert error.worst_pixel < 0.15


def by_both_algorithms(way, loudness):
    """One residual block, whose input is scaled by `loudness`. Winograd goes in tiles and windows."""
    family = ltx.describe(ltx.Config((ltx.Block("res_x"),), patch=1), width=8)
    weights = seeded_weights(family.weight_shapes)
    weights |= {key: weight * loudness for key, weight in weights.items() if ".conv_in." in key}
    model = Autoencoder(Checkpoint(family, weights), way.device, way.dtype)
    decode = functools.partial(job_of, model, latent_for(model, 2, 2, 3), way.name)
    with by_winograd(way.name), planned_as(Layout((), ((1, 2),), window=1, winograd_frames=2)):
        frames = decode(algorithm="winograd").collect(CPU)
    return decode(algorithm="direct").collect(CPU), frames


@pytest.mark.parametrize("loudness", [1, 1e-5])
@pytest.mark.parametrize("way", IN_BF16, indirect=True)
def test_a_decode_agrees_with_the_direct_one_even_if_a_layer_is_too_faint_for_fp16(
    in_every_layer, way, loudness, caplog
):
    assert 0 < error_against(*by_both_algorithms(way, loudness)).worst_pixel < 0.02
    assert not tacit_warnings(caplog)


@pytest.mark.parametrize("way", IN_BF16, indirect=True)
def test_an_overflow_of_fp16_goes_on_by_the_direct_algorithm(in_every_layer, way, caplog):
    assert torch.equal(*by_both_algorithms(way, loudness=1e7))
    [warning] = tacit_warnings(caplog)
    assert "overflowed under Winograd" in warning


def test_without_tensor_cores_it_says_so_and_decodes(weights, caplog):
    model, latent = model_of(weights), latent_of(1, 2, 2)
    assert torch.equal(job_of(model, latent, algorithm="winograd").collect(CPU), job_of(model, latent).collect(CPU))
    [warning] = tacit_warnings(caplog)
    assert "winograd cannot run: it needs 16-bit weights and a tensor-core route" in warning
    with pytest.raises(InputError, match="no algorithm 'fft'"):
        job_of(model, latent, algorithm="fft")


@pytest.mark.parametrize(("name", "card"), [("sm90", Card("H100", (9, 0), 132)), ("sm80", Card("A100", (8, 0), 108))])
@pytest.mark.parametrize(
    ("family", "size"), [(wan21, (21, 60, 104)), (wan22, (31, 44, 80)), (ltx, (16, 22, 38)), (hunyuan15, (13, 30, 53))]
)
def test_the_planner_takes_it_for_wide_layers_and_counts_its_memory(monkeypatch, name, card, family, size):
    monkeypatch.setattr(attention, "card_of", lambda _: card)
    description, route = family.describe(), KERNEL_ROUTES[name](card, GPU, BF16)
    auto = Planner(fastest_program(description, route, lambda _: True), size)
    fast = Winograd(route)
    allowed = Planner(fastest_program(description, route, lambda _: True, fast), size)
    [whole] = allowed.unlimited.sections
    assert min(description.stages[index].layer.out_channels for index in whole.winograd_stages) >= 128
    assert allowed.unlimited.cost < auto.unlimited.cost
    assert not auto.unlimited.winograd_layers
    assert whole.working_bytes >= whole.pool_bytes + whole.workspace_bytes > whole.pool_bytes

    budget = (auto.least_budget + auto.unlimited.peak_bytes) / 2
    assert allowed.least_budget <= auto.least_budget
    assert allowed.plan(budget).peak_bytes <= budget
    assert allowed.plan(budget).cost <= Planner(program_of(description, route), size).plan(budget).cost


@pytest.mark.parametrize(
    ("name", "card", "narrowest"), [("sm90", Card("H100", (9, 0), 132), 256), ("sm80", RTX_4090, 1024)]
)
def test_layers_that_are_too_narrow_for_it_take_pairs_as_under_auto(name, card, narrowest):
    route = KERNEL_ROUTES[name](card, GPU, BF16)
    fast, description = Winograd(route), hunyuan15.describe()
    program = fastest_program(description, route, lambda _: True, fast)
    for reader, writer in description.norm_readers.items():
        method = program.methods[reader][0]
        assert program.methods[writer][0].layer.fp16_normed == method.arithmetic.fp16_operands
        if winograd.serves(method.layer) and method.layer.in_channels == method.layer.out_channels:
            is_wide = method.layer.out_channels >= narrowest
            assert (isinstance(method, WinogradMethod), method.arithmetic.has_pairs) == (is_wide, not is_wide)


def test_after_a_clips_first_frame_wans_layers_get_frames_in_fours(monkeypatch):
    model, lengths = seeded_model(wan22.describe(2)), []
    compute_nothing(monkeypatch)
    monkeypatch.setattr(TorchMethod, "convolve", lambda method, _, call: lengths.append((method, len(call.frames))))
    monkeypatch.setattr(cost.StageCost, "price", lambda *_: cost.Price(1, winograd_bytes=1))
    with planned_as(Layout((), ((1, 1),), chunk_elements=1, winograd_frames=4)):
        model.decode(latent_for(model, 7, 1, 1))
    assert [length for method, length in lengths if method.layer.float_output] == [1] + [4] * 6


@ON_GPU_IN_BF16
@pytest.mark.parametrize(("seeded", "size"), [(seeded_wan21, (5, 30, 45)), (lambda: seeded_wan22(128), (3, 22, 35))])
def test_no_further_from_fp32_than_stock(way, seeded, size):
    weights = seeded()
    trusted_winograd(opened(way, []))
    with by_winograd(way.name):
        assert_no_worse_than_stock(weights, latent_of(*size, channels=len(weights["conv2.bias"])), way, "winograd")


@ON_GPU_IN_BF16
def test_on_trained_weights_too(in_every_layer, way):
    trusted_winograd(opened(way, []))
    with by_winograd(way.name):
        assert_no_worse_than_stock(load_file(VAE_FILE), load_latent(LATENT_FILE), way, "winograd")


@ON_GPU_IN_BF16
@pytest.mark.parametrize("budget", [1.5, 3])
def test_a_budget_is_never_exceeded(way, budget):
    model = seeded_model(wan22.describe(128), GPU, way.dtype)
    decode = job_of(model, latent_for(model, 6, 44, 80), way.name, int(budget * GIB), algorithm="winograd")
    empty_the_gpu()
    before = torch.cuda.memory_reserved()
    with by_winograd(way.name), allocator_capped_at(before + budget * GIB, GPU):
        decode.collect(CPU)
    assert decode.plan.winograd_layers
    assert torch.cuda.max_memory_reserved() - before <= budget * GIB
