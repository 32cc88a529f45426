"""The memory that a job leaves to others, and the RAM that it pins. Cards are stood in for."""

from types import SimpleNamespace

import pytest
import torch

from comfyui_tacit.comfyui import room
from comfyui_tacit.errors import OutOfMemoryError
from comfyui_tacit.vae.engine import memory

from support.models import CPU, job_of, latent_of, model_of

MIB, GIB, GPU = 2**20, 2**30, torch.device("cuda", 0)


@pytest.fixture
def job(weights):
    """It takes itself to be on a card, and so cannot run."""
    job = job_of(model_of(weights), latent_of(3, 30, 40))
    job.route = SimpleNamespace(device=GPU)
    return job


@pytest.mark.parametrize(("system", "card", "left"), [("linux", 24, 256), ("win32", 8, 600), ("win32", 16, 700)])
def test_windows_is_left_more_of_the_card(monkeypatch, system, card, left):
    monkeypatch.setattr(memory, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(memory, "_held_by_torch", lambda _: (0, 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (4 * GIB, card * GIB))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0, raising=False)
    assert memory.free_bytes(GPU) == 4 * GIB - left * MIB


@pytest.mark.parametrize("ask", [room.make_room, room.keep_to_spare_memory])
def test_the_hosts_reserve_is_left_alone(comfyui, job, monkeypatch, ask):
    monkeypatch.setattr("comfy.model_management.EXTRA_RESERVED_VRAM", 3 * GIB)
    monkeypatch.setattr("comfy.model_management.get_free_memory", lambda *_, **__: 4 * GIB)
    monkeypatch.setattr("comfy.model_management.free_memory", lambda *_: None)
    ask(job)
    assert job.granted_bytes == GIB


def test_frames_that_leave_no_ram_to_pin_are_refused(job, monkeypatch):
    frames, one_frame = 9 * 240 * 320 * 12, 240 * 320 * 12
    assert job.pinned_bytes >= 4 * one_frame
    monkeypatch.setattr(job, "fill", lambda result, _: result)
    monkeypatch.setattr(memory, "_most_host_bytes", lambda: frames + job.pinned_bytes)
    assert job.collect(CPU).shape == job.shape
    monkeypatch.setattr(memory, "_most_host_bytes", lambda: frames + one_frame)
    with pytest.raises(OutOfMemoryError, match="of RAM"):
        job.collect(CPU)


def test_weights_count_as_pinned_until_they_are_parked(job):
    without = job.pinned_bytes
    job._model.is_resident = False
    assert job.pinned_bytes >= without + job._program.weight_bytes
    job._model.park(job._program)
    assert job.pinned_bytes == without


def test_a_copy_to_the_host_goes_on_when_nothing_can_be_pinned(monkeypatch):
    def empty_like(tensor, pin_memory=False, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return torch.zeros_like(tensor, **options)

    monkeypatch.setattr(torch, "empty_like", empty_like)
    assert torch.equal(memory.copy_to_host(torch.arange(5.0)), torch.arange(5.0))
