"""Batches on a real local Ray. `make test-ray` runs these."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import torch

from comfyui_tacit.demo.files import VAE_FILE

from support.batches import contents, spoil, write_latents
from support.media import moving_colours, write_video
from support.sandbox import ROOT

pytestmark = pytest.mark.ray


def start(folder, *words):
    command = [sys.executable, ROOT, *words, "--vae", VAE_FILE, "--json"]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    out, err = process.communicate(timeout=600)
    return process.returncode, json.loads(out), err


def writer_in(folder, process):
    """The worker that is part way through a file, stopped there. Its scratch file's name says which it is."""
    while process.poll() is None:
        for scratch in folder.glob(".*.partial") if len(list(folder.glob("[0-9]*"))) > 1 else []:
            worker = psutil.Process(int(scratch.name.split("-")[1]))
            worker.suspend()
            if scratch.exists():
                return worker
            worker.resume()
    raise AssertionError(process.communicate())


def test_with_a_worker_killed_the_outputs_equal_those_without_ray(tmp_path, monkeypatch):
    # The number of threads changes the order of a sum, and so a video's bytes.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    spoil(*write_latents(tmp_path / "in", 15, frames=2, side=8)[-3:])
    words = "decode", "in", "--format", "mp4", "--device", "cpu", "--keep-going"
    assert finish(start(tmp_path, *words, "-o", "plain"))[1]["written"] == 12

    process = start(tmp_path, *words, "-o", "spread", "--ray", "--workers", "2")
    writer = writer_in(tmp_path / "spread", process)
    started = psutil.Process(process.pid).children(recursive=True)
    assert writer in started
    writer.kill()
    status, summary, err = finish(process)
    assert (status, summary["written"], summary["failed"]) == (1, 12, 3), err
    assert err.count("A Ray worker was lost") == 1
    assert contents(tmp_path / "spread") == contents(tmp_path / "plain")
    _, alive = psutil.wait_procs(started, timeout=60)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_encoding_checks_first_and_passes_its_warnings_on(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a", "b"):
        write_video(tmp_path / "in" / f"{name}.mp4", moving_colours(6))
    (bad := tmp_path / "in" / "c.mp4").write_text("no video")
    status, summary, _ = finish(start(tmp_path, "encode", "in", "-o", "out", "--ray"))
    assert (status, summary["written"], os.listdir(tmp_path)) == (2, 0, ["in"])
    bad.unlink()
    status, summary, err = finish(start(tmp_path, "encode", "in", "-o", "out", "--ray"))
    assert (status, sorted(os.listdir(tmp_path / "out"))) == (0, ["a.latent", "b.latent"])
    assert err.count("last of the 6 frames is dropped") == 2
    assert f"on {'cuda' if torch.cuda.is_available() else 'cpu'}" in err
