"""The algorithm auto: which layers take what on which card, and whole decodes by it."""

import collections
import math
import weakref
from types import SimpleNamespace

import pytest
import torch

from comfyui_tacit import Autoencoder, BudgetError, DecodeError, RouteError, load_vae
from comfyui_tacit.benchmarks.budget import allocator_capped_at
from comfyui_tacit.benchmarks.geforce import CLIPS
from comfyui_tacit.benchmarks.harness.measure import empty_the_gpu, error_against
from comfyui_tacit.benchmarks.harness.traffic import most_gigabytes_per_second
from comfyui_tacit.benchmarks.seeded.weights import seeded_wan21, seeded_weights
from comfyui_tacit.comfyui import room
from comfyui_tacit.demo.files import LATENT_FILE, VAE_FILE
from comfyui_tacit.files.latent_file import load_latent
from comfyui_tacit.kernels import self_test
from comfyui_tacit.kernels.conv import attention
from comfyui_tacit.kernels.conv.arithmetic import DIRECT
from comfyui_tacit.kernels.routes import KERNEL_ROUTES
from comfyui_tacit.kernels.runtime.card import Card, standing_in_for
from comfyui_tacit.vae import job
from comfyui_tacit.vae.budget import GIB
from comfyui_tacit.vae.checkpoint import Checkpoint
from comfyui_tacit.vae.engine import programs
from comfyui_tacit.vae.engine.fp16_range import bounded_stages
from comfyui_tacit.vae.engine.model import Model
from comfyui_tacit.vae.families import hunyuan15, ltx, minimax_h3, seedvr2, wan21, wan22, wan_encoder
from comfyui_tacit.vae.planner import plan
from comfyui_tacit.vae.planner.plan import Planner
from comfyui_tacit.vae.planner.program import Program, fastest_program, program_of

from support.accuracy import assert_no_worse_than_stock
from support.checks import by_row_pairs, poisoned_allocations, tacit_warnings
from support.emulator import RTX_4090
from support.models import CPU, job_of, latent_for, latent_of, model_of
from support.plans import Layout, cuts_of, planned_as
from support.routes import BF16, FP16, GEFORCE_WAYS, GPU, GPU_WAYS

ON_A_GEFORCE = pytest.mark.parametrize("way", GEFORCE_WAYS, indirect=True)
IN_BF16 = [way for way in GEFORCE_WAYS if way.values[0].dtype == BF16]
EMULATED_IN_BF16 = pytest.mark.parametrize("way", IN_BF16[:1], indirect=True)
ON_GPU_IN_BF16 = pytest.mark.parametrize("way", [way for way in IN_BF16 if way in GPU_WAYS], indirect=True)

SMALL = ltx.describe(ltx.Config((ltx.Block("res_x"), ltx.Block("compress_space")), patch=1), width=8)
[FIRST_OF_THE_BLOCK] = [key for key in SMALL.weight_shapes if key.endswith("conv1.conv.weight")]


def small_vae(way, loudness=1, dtype=None):
    """A norm follows the layer that is made louder, so the picture stays a picture."""
    weights = seeded_weights(SMALL.weight_shapes)
    weights[FIRST_OF_THE_BLOCK] = weights[FIRST_OF_THE_BLOCK] * loudness
    return Autoencoder(Checkpoint(SMALL, weights), way.device, dtype or way.dtype)


@pytest.mark.parametrize(
    ("card", "route", "dtype", "family", "expected"),
    [
        ("RTX 4090", "sm80", BF16, wan21, {"fp16 chains": 28, "fp32 sums": 1}),
        ("RTX 4090", "sm80", BF16, hunyuan15, {"fp16 chains": 34, "fp32 sums": 5 + 2}),
        ("RTX 4090", "sm80", FP16, hunyuan15, {"fp16 chains": 34, "fp32 sums": 1}),
        ("RTX 2060", "sm75", FP16, wan21, {"fp16 chains": 28, "fp32 sums": 1}),
        ("RTX A6000", "sm80", BF16, wan21, {"fp32 sums": 29}),
        ("RTX 4090", "simt", BF16, wan21, {}),
        ("T4", "sm75", FP16, wan21, {}),
        ("A100", "sm80", BF16, wan21, {}),
        ("H100", "sm90", BF16, wan21, {"frame pairs": 28}),
        ("H100", "sm90", BF16, wan22, {"squares": 22, "frame pairs": 6, "box sums": 3}),
        ("H100", "sm90", FP16, wan22, {"frame pairs": 28, "box sums": 3}),
        ("H100", "sm90", BF16, ltx, {"squares": 30, "frame pairs": 10 + 3}),
        ("H100", "sm90", BF16, hunyuan15, {"frame pairs": 34 + 4}),
        ("H100", "sm90", FP16, hunyuan15, {"frame pairs": 34}),
        ("H100", "sm90", FP16, seedvr2, {}),
    ],
    ids=lambda value: getattr(value, "FAMILY", None),
)
def test_what_each_card_gets(card, route, dtype, family, expected):
    kernels = KERNEL_ROUTES[route](standing_in_for(card, Card("H100", (9, 0), 132)), GPU, dtype)
    program = fastest_program(family.describe(), kernels, is_bounded=lambda _: True)
    methods = program.all_methods
    taken = [str(method.arithmetic).removeprefix("row pairs, ") for method in methods if method.arithmetic != DIRECT]
    assert collections.Counter(taken) == expected
    fp16_writers = [stage for stage in program.methods if any(method.layer.fp16_normed for method in stage)]
    assert len(fp16_writers) == sum(method.arithmetic.fp16_operands for method in methods)


def test_a_level_takes_its_frames_in_chunks_of_one_length():
    route, family = KERNEL_ROUTES["sm90"](Card("H100", (9, 0), 132), GPU, BF16), wan22.describe()
    [section] = Planner(fastest_program(family, route, lambda _: True), (31, 44, 80)).unlimited.sections
    # By themselves its first two stages would take eight.
    assert set(section.chunk_lengths[:16]) == {6}


def test_which_layers_of_encoders_have_room_for_frame_pairs():
    route = KERNEL_ROUTES["sm90"](Card("H100", (9, 0), 132), GPU, FP16)
    encoders = (
        wan_encoder.describe_21(),
        wan_encoder.describe_22(),
        seedvr2.describe_encoder(),
        minimax_h3.describe_encoder(),
    )

    def narrowest_paired(encoder):
        paired = fastest_program(encoder, route, lambda _: True).pairing_stages
        return min((encoder.stages[index].out_channels for index in paired), default=None)

    assert list(map(narrowest_paired, encoders)) == [384, 96, None, 128]


@pytest.mark.parametrize("clip", [clip for clip in CLIPS if clip.size[2] > 1], ids=str)
def test_no_layer_of_a_video_vae_asks_more_of_an_rtx_3060s_memory_than_it_gives(clip):
    assert 100 < most_gigabytes_per_second(clip.describe()) < 360


@pytest.mark.parametrize(
    ("key", "factor"),
    [
        ("residual.2.weight", 1e4),
        ("residual.2.weight", 1e-3),
        ("residual.2.weight", torch.nan),
        ("residual.0.gamma", 1e4),
        ("residual.0.gamma", 1e-4),
    ],
)
def test_a_layer_whose_weights_or_gains_leave_fp16s_range_is_not_bounded(weights, key, factor):
    family, key = wan21.describe(8), f"decoder.upsamples.12.{key}"
    assert bounded_stages(family, weights) == family.norm_readers.keys()
    [stage] = family.norm_readers.keys() - bounded_stages(family, weights | {key: weights[key] * factor})
    assert "decoder.upsamples.12.residual.2.weight" in family.stages[stage].step.filters.stored


@ON_A_GEFORCE
def test_tiles_that_start_on_odd_and_even_rows_give_the_same_bits(way):
    vae = small_vae(way)
    latent = latent_for(vae, 2, 7, 2)
    with by_row_pairs("half_pairs", "pairs"), poisoned_allocations():
        whole = vae.decode(latent, route=way.name)
    for cuts in ((), tuple(cuts_of(SMALL))):
        with planned_as(Layout(cuts, ((3, 1),) * (len(cuts) + 1), window=1)), poisoned_allocations():
            assert torch.equal(vae.decode(latent, route=way.name), whole)
    with by_row_pairs():
        direct = vae.decode(latent, route=way.name, algorithm="direct")
    assert 0 < error_against(direct, whole).worst_pixel < 0.02


@pytest.mark.parametrize("way", IN_BF16, indirect=True)
def test_weights_with_which_a_chain_would_overflow_give_the_right_pixels(way, monkeypatch, caplog):
    vae = small_vae(way, loudness=2**17)
    latent = latent_for(vae, 1, 4, 3)
    exact = small_vae(way, 2**17, torch.float32).decode(latent, route="torch")
    with by_row_pairs("half_pairs", "pairs"):
        assert error_against(exact, vae.decode(latent, route=way.name)).worst_pixel < 0.02
    assert not tacit_warnings(caplog)

    monkeypatch.setattr(programs, "bounded_stages", lambda description, _: description.norm_readers)
    with pytest.raises(DecodeError, match="overflowed"):
        small_vae(way, loudness=2**17).decode(latent, route=way.name)


@EMULATED_IN_BF16
def test_row_pairs_that_fail_their_self_test_leave_the_route_to_the_direct_algorithm(way, caplog):
    def check(route, arithmetic=DIRECT):
        if arithmetic.half_sums:
            raise RouteError("it is wrong")

    vae = small_vae(way)
    latent = latent_for(vae, 1, 2, 2)
    # The emulator has patched the same name, so this patch must be undone first.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_test, "check_known_answer", check)
        frames = vae.decode(latent, route=way.name)
    assert torch.equal(frames, vae.decode(latent, route=way.name, algorithm="direct"))
    assert tacit_warnings(caplog) == ["[Tacit] Decoding by the direct algorithm, since auto cannot run: it is wrong."]


@pytest.mark.parametrize("size", [(1, 1, 1), (1, 90, 160), (21, 22, 38)])
@pytest.mark.parametrize("clip", CLIPS[::2], ids=str)
@pytest.mark.parametrize(("name", "card"), [("sm80", RTX_4090), ("sm90", Card("H100", (9, 0), 132))])
def test_pairs_fit_any_budget_that_holds_all_the_direct_algorithms_weights(name, card, clip, size, monkeypatch):
    monkeypatch.setattr(attention, "card_of", lambda _: card)
    family, route = clip.describe(), KERNEL_ROUTES[name](card, GPU, BF16)
    auto = Planner(fastest_program(family, route, is_bounded=lambda _: True), size)
    monkeypatch.setattr(Program, "may_park_weights", False)  # A planner asks as it is made.
    budget = Planner(program_of(family, route), size).least_budget
    assert auto.least_budget <= budget


@pytest.mark.parametrize("shortage", ["a budget", "foreseen", "met"])
@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("way", IN_BF16, indirect=True)
def test_weights_that_do_not_fit_together_take_turns_and_change_no_bit(way, shortage, resident, monkeypatch):
    def out_of_memory(*_):
        raise torch.cuda.OutOfMemoryError

    family = ltx.describe(ltx.Config((ltx.Block("res_x"), ltx.Block("compress_time"), ltx.Block("res_x")), patch=1), 32)
    monkeypatch.setattr(Program, "may_park_weights", True)
    monkeypatch.setattr(plan, "_packing_bytes", lambda *_: 0)
    monkeypatch.setattr(job, "_ALWAYS_FREE", 0)
    monkeypatch.setattr(job, "_SHRINKING", 0)
    vae = Autoencoder(Checkpoint(family, seeded_weights(family.weight_shapes)), way.device, way.dtype, resident)
    latent = latent_for(vae, 1, 2, 1)
    least = job_of(vae, latent, way.name).least_bytes
    decode = job_of(vae, latent, way.name, least if shortage == "a budget" else None)
    decode.granted_bytes = least if shortage == "foreseen" else math.inf
    with by_row_pairs("half_pairs", "pairs"), poisoned_allocations(), monkeypatch.context() as patch:
        if shortage == "met":
            patch.setattr(Model, "packed_for", out_of_memory)
        frames = decode.collect(CPU)
    assert (decode.plan.parks_weights, decode.resident_bytes) == (True, 0)
    assert torch.equal(frames, vae.decode(latent, route=way.name))
    assert (decode.resident_bytes > 0) == (resident or way.device == CPU)
    with pytest.raises(BudgetError):
        vae.decode(latent, route=way.name, vram_budget=least - 1)


def test_the_cache_is_emptied_between_dropping_one_packing_and_making_the_next(monkeypatch):
    vae = Autoencoder(Checkpoint(family := wan21.describe(4), seeded_weights(family.weight_shapes)), CPU)
    model, released = job_of(vae, latent_for(vae, 2, 1, 1))._model, []
    first, second = (model.programs.ready("torch", dtype, "direct") for dtype in (torch.float32, BF16))
    old = weakref.ref(model.packed_for(first)(0)[0].weights.weight)
    monkeypatch.setattr(
        "comfyui_tacit.vae.engine.model.release_cache_beyond", lambda spare, _: released.append((spare, old()))
    )
    model.packed_for(first)
    assert not released
    model.packed_for(second)
    assert released == [(0, None)]


def test_parked_weights_stay_a_streams_own_while_another_job_packs_the_same_vae():
    vae = Autoencoder(Checkpoint(family := wan21.describe(4), seeded_weights(family.weight_shapes)), CPU)
    model = job_of(vae, latent_for(vae, 2, 1, 1))._model
    own, other = (model.programs.ready("torch", dtype, "direct") for dtype in (torch.float32, BF16))
    model.park(own)
    model.packed_for(other)
    [layer] = model.fetched(own, range(1))(0)
    assert layer.weights.weight.dtype == torch.float32


@EMULATED_IN_BF16
def test_weights_that_are_on_the_card_already_need_no_free_memory(way, monkeypatch, caplog):
    vae = small_vae(way)
    latent = latent_for(vae, 1, 2, 2)
    vae.decode(latent, route=way.name)
    again = job_of(vae, latent, way.name)
    assert again.resident_bytes > again.least_bytes / 2
    monkeypatch.setattr(again, "route", SimpleNamespace(device=GPU, dtype=way.dtype))
    monkeypatch.setattr(room.host, "request_memory", lambda *_: again.wanted_bytes - again.resident_bytes)
    room.make_room(again)
    assert not tacit_warnings(caplog)


@pytest.mark.parametrize("way", GEFORCE_WAYS[1:2], indirect=True)
def test_an_overflow_that_a_forced_route_cannot_redo_is_a_decode_error(way):
    vae = small_vae(way)
    with pytest.raises(DecodeError, match=r"overflowed fp16\. Route sm75"):
        vae.decode(latent_for(vae, 1, 2, 2) * 1e7, route=way.name)


@pytest.mark.parametrize("way", [way for way in GEFORCE_WAYS if way in GPU_WAYS], indirect=True)
def test_a_flat_colour_shows_no_stripes(way):
    latent = load_latent(LATENT_FILE)[:, :, 1:2, 25:26, 20:21].expand(-1, -1, 2, 64, 64)
    vae = load_vae(VAE_FILE, GPU, way.dtype)
    with by_row_pairs("half_pairs", "pairs"):
        inside = vae.decode(latent, route=way.name)[0, :, 160:-160, 160:-160]
    even, odd = (inside[:, parity::2].mean((1, 2)) for parity in (0, 1))
    assert (even - odd).abs().max() < 0.1 / 255


@ON_GPU_IN_BF16
def test_wan_21_errs_by_far_less_than_stock(way):
    job_of(model_of(seeded_wan21(8), GPU, way.dtype), latent_of(1, 1, 1), way.name)  # For the self-tests.
    with by_row_pairs("half_pairs", "pairs"):
        assert_no_worse_than_stock(seeded_wan21(), latent_of(5, 30, 52), way, share=0.65)


@ON_GPU_IN_BF16
@pytest.mark.parametrize(
    ("family", "size", "budget"),
    [(wan21, (6, 61, 104), 0.5), (hunyuan15, (3, 15, 27), 4.3), (hunyuan15, (3, 15, 27), 2)],
)
def test_a_budget_is_never_exceeded_and_changes_no_bit(way, family, size, budget):
    checkpoint = Checkpoint(family.describe(), seeded_weights(family.describe().weight_shapes, drawn_on=GPU))
    vae = Autoencoder(checkpoint, GPU, way.dtype)
    latent = latent_for(vae, *size)
    decode = job_of(vae, latent, way.name, int(budget * GIB))
    empty_the_gpu()
    before = torch.cuda.memory_reserved()
    with by_row_pairs("half_pairs", "pairs"), allocator_capped_at(before + budget * GIB, GPU):
        frames = decode.collect(CPU)
    assert torch.cuda.max_memory_reserved() - before <= budget * GIB
    assert torch.equal(frames, vae.decode(latent, route=way.name))
