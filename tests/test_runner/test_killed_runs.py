"""What a run leaves when it is killed outright."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from fractions import Fraction

import psutil
import pytest
import torch

from comfyui_tacit import atomic
from comfyui_tacit.files.frame_files import Destination

from support.sandbox import ROOT
from support.workflows import EXAMPLES, decoding_graph

# Stops in the middle of a video and of a folder of PNGs, without the seconds that torch takes to import.
WRITER = f"""
import pathlib, runpy, sys
runpy.run_path({str(ROOT / "__main__.py")!r})["_load_root_as_package"]()
from comfyui_tacit import atomic
from comfyui_tacit.runner.folders import Folders
from comfyui_tacit.runner.output_names import OutputNames
[path] = OutputNames(Folders(*[pathlib.Path(sys.argv[1])] * 3)).new_paths("video/Tacit", ".mp4")
with atomic.replacing(path) as scratch:
    scratch.write_text("half")
    (frames := atomic.scratch_in(path.parent)).mkdir()
    (frames / "a_00000.png").touch()
    print(flush=True)
    sys.stdin.read()
"""
# Where SIGTERM exists it is ignored, and no other thread gets a turn.
STUCK_COMFYUI = """
import os, pathlib, signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
pathlib.Path("pid.new").write_text(str(os.getpid()))
os.rename("pid.new", "pid")
import ctypes
ctypes.PyDLL("kernel32").Sleep(60_000) if os.name == "nt" else ctypes.PyDLL(None).sleep(60)
"""


@contextlib.contextmanager
def writer_killed_afterwards(output):
    command = [sys.executable, "-c", WRITER, output]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_run_removes_what_a_dead_run_left_and_nothing_of_a_live_one(tacit_run):
    demo, folder = json.loads((EXAMPLES / "decode_latent.json").read_text()), tacit_run.output / "video"
    with writer_killed_afterwards(tacit_run.output):
        unfinished = names_in(folder)
        [first] = tacit_run.files(demo)
        assert len(unfinished) == 3
        assert names_in(folder) == unfinished | {"Tacit_00002_.mp4"}
    [second] = tacit_run.files(demo)
    assert set(folder.iterdir()) == {first, second}


@pytest.mark.parametrize("stem", [None, "a"], ids=["a file", "PNGs"])
def test_a_decode_removes_them_too_but_not_another_machines(tmp_path, monkeypatch, stem):
    with writer_killed_afterwards(tmp_path):
        folder = tmp_path / "video"
    destination = Destination(folder, stem) if stem else Destination(folder / "a.safetensors")

    def left_after_writing():
        destination.write([torch.zeros(1, 2, 2, 3)], (1, 1, 2, 2, 3), Fraction(1))
        return len(list(folder.glob(".*.partial")))

    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "another machine")
        assert left_after_writing() == 2
    assert left_after_writing() == 0


def test_frames_that_are_being_written_are_marked_with_their_run(tmp_path, monkeypatch):
    def chunks():
        yield torch.zeros(1, 2, 2, 3)
        monkeypatch.setattr(psutil, "pid_exists", lambda pid: pid != os.getpid())
        assert atomic.remove_abandoned(tmp_path)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Destination(tmp_path, "a").write(chunks(), (1, 1, 2, 2, 3), Fraction(1))


def test_a_comfyui_that_is_stuck_ends_with_the_run_that_started_it(tacit_run, tmp_path):
    for name in ("comfy", "temporary"):
        (tmp_path / name).mkdir()
    (tmp_path / "main.py").write_text(STUCK_COMFYUI)
    graph = tacit_run.save("a.json", json.dumps(decoding_graph()))
    command = [sys.executable, ROOT, "run", graph, "--comfyui", tmp_path, "--device", "cpu"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path / "temporary")}) as run:
        try:
            wait_for((tmp_path / "pid").exists, 60)
            comfyui = psutil.Process(int((tmp_path / "pid").read_text()))
            assert names_in(tmp_path / "temporary")
        finally:
            run.kill()
    try:
        wait_for(lambda: not comfyui.is_running() and not names_in(tmp_path / "temporary"), 15)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            comfyui.kill()


def test_a_full_folder_is_not_listed_for_every_file_that_is_written(tmp_path, monkeypatch):
    listings = []
    monkeypatch.setattr(os, "listdir", lambda folder: listings.append(folder) or ["a.latent"] * 5000)
    for _ in range(22):
        with atomic.replacing(tmp_path / "a.latent") as scratch:
            scratch.touch()
    assert len(listings) == 2
