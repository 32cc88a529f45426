"""Weights that go up anew for each job leave the device as soon as their part of the network is done."""

import pytest
import torch

from comfyui_tacit.benchmarks.budget import allocator_capped_at
from comfyui_tacit.benchmarks.harness.measure import empty_the_gpu
from comfyui_tacit.kernels.conv import attention
from comfyui_tacit.kernels.routes import KERNEL_ROUTES
from comfyui_tacit.vae.engine.model import Model
from comfyui_tacit.vae.families import ltx, wan21
from comfyui_tacit.vae.job import Job, may_shed
from comfyui_tacit.vae.options import Options
from comfyui_tacit.vae.planner import plan
from comfyui_tacit.vae.planner.program import program_of

from support.checks import on_route
from support.encoders import NARROW_ENCODERS
from support.models import CPU, job_of, latent_for, seeded_model
from support.plans import working_memory
from support.routes import GPU, RTX_3060

HEAVY_AT_FIRST = ltx.describe(
    ltx.Config((ltx.Block("res_x", layers=3), ltx.Block("compress_all", multiplier=8), ltx.Block("res_x")), patch=4), 8
)


def without_resident_weights(vae):
    for model in vae._models.values():
        model.is_resident = False
    return vae


@pytest.fixture
def vae(monkeypatch):
    monkeypatch.setattr(plan, "_packing_bytes", lambda *_: 0)
    return without_resident_weights(seeded_model(HEAVY_AT_FIRST))


def test_shedding_takes_less_memory_than_keeping_and_changes_no_bit(vae):
    latent = latent_for(vae, 3, 16, 16)
    kept, shed = job_of(seeded_model(HEAVY_AT_FIRST), latent), job_of(vae, latent)
    vae.decode(latent)  # On a CPU the parked weights would count too.
    with working_memory() as allocations:
        frames = shed.collect(CPU)
    assert torch.equal(frames, kept.collect(CPU))
    assert (shed.plan.sheds_weights, kept.plan.sheds_weights) == (True, False)
    assert allocations.peak <= shed.plan.peak_bytes < 0.9 * kept.plan.peak_bytes


@pytest.mark.parametrize(("batch", "sheds"), [(1, True), (2, False)])
def test_a_batch_keeps_its_weights_and_the_estimate_for_comfyui_knows(vae, batch, sheds):
    latent = latent_for(vae, 3, 8, 8, batch)
    chosen = job_of(vae, latent).plan
    assert (chosen.sheds_weights, chosen.peak_bytes) == (sheds, vae.peak_bytes(latent.shape, Options()))


def test_an_encoder_keeps_its_weights():
    [model] = without_resident_weights(seeded_model(NARROW_ENCODERS["Wan 2.1"]))._models.values()
    assert not may_shed(model, 1, 5)


def test_the_second_sections_weights_have_room_before_the_first_section_ends(vae, monkeypatch):
    def counting(model, *stages, fetched=Model.fetched):
        queued.append(decode._queued_frames)
        return fetched(model, *stages)

    decode, queued = job_of(vae, latent_for(vae, 3, 8, 8)), []
    monkeypatch.setattr(Model, "fetched", counting)
    decode.collect(CPU)
    assert queued == [0, 0]


def test_a_stream_that_fails_after_shedding_fetches_the_weights_again(vae, monkeypatch):
    def failing_once(job, item, part, finished=Job._finished):
        if part.place.frames.start and not failed_in:
            failed_in.append(job.plan)
            raise torch.cuda.OutOfMemoryError
        return finished(job, item, part)

    latent, failed_in = latent_for(vae, 6, 8, 8), []
    expected = vae.decode(latent)
    monkeypatch.setattr(Job, "_finished", failing_once)
    monkeypatch.setattr(Job, "_shrink", lambda _: None)
    assert torch.equal(torch.cat(list(vae.stream(latent)), dim=1), expected)
    assert failed_in[0].sheds_weights


@pytest.mark.parametrize(
    ("family", "size", "sheds"),
    [(ltx, (16, 22, 38), True), (ltx, (3, 8, 12), True), (ltx, (400, 22, 38), False), (wan21, (3, 60, 104), False)],
    ids=["heavy weights", "a small clip", "frames that outweigh them", "light weights"],
)
def test_a_plan_sheds_only_where_the_weights_make_that_clearly_leaner(family, size, sheds, monkeypatch):
    monkeypatch.setattr(attention, "card_of", lambda _: RTX_3060)
    program = program_of(family.describe(), KERNEL_ROUTES["sm80"](RTX_3060, GPU, torch.bfloat16))
    allowed, kept = (plan.Planner(program, size, may_shed).unlimited for may_shed in (True, False))
    assert allowed.sheds_weights == sheds
    assert allowed.peak_bytes < 0.9 * kept.peak_bytes if sheds else allowed == kept
    assert allowed.peak_bytes > program.weight_bytes + allowed.sections[0].working_bytes


@pytest.mark.parametrize("capped", [True, False], ids=["capped", "left to itself"])
@pytest.mark.parametrize("route", [pytest.param(name, marks=pytest.mark.gpu(name)) for name in ("sm80", "sm90")])
def test_on_the_gpu_shed_weights_make_room_within_the_budget(route, capped):
    vae = seeded_model(ltx.describe(), GPU, torch.bfloat16)
    latent = latent_for(vae, 5, 16, 24)
    expected = vae.decode(latent, route=route)
    vae = without_resident_weights(seeded_model(ltx.describe(), GPU, torch.bfloat16))
    budget = job_of(vae, latent, route).wanted_bytes
    empty_the_gpu()
    before = torch.cuda.memory_reserved()
    for _ in ("packing the weights", "with them packed"):
        decode = job_of(vae, latent, route, budget)
        with on_route(route), allocator_capped_at(before + budget if capped else None, GPU):
            assert torch.equal(decode.collect(CPU), expected)
        assert decode.plan.sheds_weights
    assert 0.85 * budget <= torch.cuda.max_memory_reserved() - before <= budget
