"""Batches of `tacit decode` and `tacit encode`."""

import errno
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import av
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from comfyui_tacit import InputError, load_vae
from comfyui_tacit.benchmarks.harness.child_command import child_command
from comfyui_tacit.cli import decode, encode, main
from comfyui_tacit.demo.files import VAE_FILE
from comfyui_tacit.files import latent_file
from comfyui_tacit.files.clips import ClipFiles, open_clip
from comfyui_tacit.files.frame_files import Destination
from comfyui_tacit.files.latent_file import load_latent
from comfyui_tacit.vae.families.wan21 import STATISTICS

from support.batches import contents, spoil, write_latents
from support.checks import tacit_warnings
from support.media import moving_colours, write_pictures, write_video
from support.models import latent_of, save_latent

# Dies with no clean-up at this move of a finished file.
KILLED = """
import itertools, os, pathlib, sys
from comfyui_tacit.cli import main
moves, replace = itertools.count(), pathlib.Path.replace
pathlib.Path.replace = lambda *paths: os._exit(9) if next(moves) == {move} else replace(*paths)
main({words!r})
"""


@pytest.fixture
def tacit(vae_file, tmp_path, monkeypatch, capsys):
    """Runs a command with --json on the CPU, and gives its status, its JSON and its messages."""
    monkeypatch.chdir(tmp_path)

    def words(command, *args):
        vae = vae_file if command == "decode" else VAE_FILE
        return [command, "--vae", str(vae), "--device", "cpu", "--json", *map(str, args)]

    def run(*args):
        status = main(words(*args))
        out, err = capsys.readouterr()
        return status, json.loads(out), err

    run.words = words
    return run


def statuses(summary):
    return [item["status"] for item in summary["items"]]


def test_a_hundred_with_three_bad_files_and_a_kill(tacit):
    latents = write_latents(Path("in"), 100)
    save_latent(latent_of(2, 1, 1), latents[4])
    spoil(*(bad := [latents[2], latents[50], latents[99]]))
    status, summary, err = tacit("decode", "in", "-o", "whole", "--keep-going")
    assert (status, summary["status"], summary["written"], summary["failed"]) == (1, "error", 97, 3)
    assert [item["input"] for item in summary["items"] if item["error"]] == list(map(str, bad))
    assert err.endswith("97 written, 3 failed:\n" + "".join(f"  {path}\n" for path in bad))
    assert all(cause in err for cause in ("is cut off", "48 channels", "NaN"))

    # Three clips of one frame are done, and two of the next one's five frames are in place.
    words = tacit.words("decode", "in", "-o", "broken", "--keep-going")
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    killed = subprocess.run(child_command(KILLED.format(move=5, words=words)), env=os.environ | threads, check=False)
    assert (killed.returncode, len(list(Path("broken").glob("4_*.png")))) == (9, 2)
    status, summary, _ = tacit("decode", "in", "-o", "broken", "--keep-going", "--skip-existing")
    assert (status, summary["skipped"], summary["written"]) == (1, 3, 94)
    assert contents(Path("broken")) == contents(Path("whole"))


def test_without_keep_going_a_bad_file_stops_all_before_any_is_decoded(tacit):
    spoil(*write_latents(Path("in"), 4)[1:])
    status, summary, _ = tacit("decode", "in", "-o", "out")
    assert (status, statuses(summary)) == (2, ["pending", "failed", "pending", "pending"])
    assert "is cut off" in summary["error"]
    assert not Path("out").exists()


def test_resuming_gives_the_batchs_names_and_leaves_what_is_there(tacit):
    first, second = write_latents(Path("in"), 2)
    Path("clip-0.mp4").write_text("earlier")
    first.write_text("not even read")
    status, summary, _ = tacit("decode", first, second, "-o", "clip.mp4", "--skip-existing")
    assert (status, statuses(summary)) == (0, ["skipped", "written"])
    assert [item["output"] for item in summary["items"]] == [os.path.abspath(f"clip-{n}.mp4") for n in (0, 1)]
    assert Path("clip-0.mp4").read_text() == "earlier"
    assert tacit("decode", "in", "-o", "clip.mp4", "--skip-existing", "--vae", "not needed")[1]["skipped"] == 2


def test_an_empty_output_is_not_taken_for_a_finished_one(tacit):
    write_latents(Path("in"), 1)
    write_pictures(Path("in"), ["a.png"], moving_colours(1, 16, 16))
    Path("out").mkdir()
    for name, command, *options in [
        ("0_00000.png", "decode"),
        ("0.mp4", "decode", "--format", "mp4"),
        ("a.latent", "encode"),
        ("a_0016x0016_wan.safetensors", "encode", "--latent-format", "musubi"),
    ]:
        Path("out", name).touch()
        assert statuses(tacit(command, "in", "-o", "out", "--skip-existing", *options)[1]) == ["written"]
        assert Path("out", name).stat().st_size


@pytest.mark.skipif(os.name == "nt", reason="the input's path would be too long already")
def test_a_name_that_is_too_long_for_its_output_fails_alone(tacit):
    write_latents(Path("in"), 2)[1].rename(f"in/{'x' * 248}.latent")
    write_pictures(Path("in"), ["a.png", f"{'x' * 251}.png"], moving_colours(2, 16, 16))
    Path("out").mkdir()
    for command, *options in (["decode"], ["decode", "--format", "safetensors"], ["encode"]):
        assert statuses(tacit(command, "in", "-o", "out", "--keep-going", *options)[1]) == ["written", "failed"]


def test_a_folder_gives_its_latents_and_nothing_else(tacit, vae_file):
    write_latents(Path("in"), 1)
    for name in ("notes.txt", "._0.latent", "0_wan_te.safetensors"):
        Path("in", name).write_text("no latent")
    Path("in/vae.safetensors").write_bytes(vae_file.read_bytes())
    for output in (["clip.mp4"], ["videos", "--format", "webm"]):
        assert tacit("decode", "in", "--vae", "in/vae.safetensors", "-o", *output)[0] == 0
    assert (sorted(os.listdir()), os.listdir("videos")) == (["clip-0.mp4", "in", "videos"], ["0.webm"])


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([".", "-o", "out"], "holds no latent"),
        (["in", "-o", "in", "--format", "safetensors"], "take these outputs for latents"),
        (["in", "-o", "a.mp4", "--format", "webm"], "is no webm file"),
        (["in", "-o", "out", "--crf", "20", "--keep-going"], "are for videos"),
        (["in", "-o", "out", "--workers", "2"], "Add --ray"),
        (["in", "-o", "out", "--ray", "in"], "no address"),
        (["in", "-o", "out", "--ray", "--device", "cuda:1"], "CUDA_VISIBLE_DEVICES"),
        (["in", "-o", "out", "--ray"], "pip install ray"),
    ],
)
def test_a_bad_call_is_refused_as_a_whole(tacit, monkeypatch, args, words):
    monkeypatch.setitem(sys.modules, "ray", None)
    write_latents(Path("in"), 2)
    status, summary, _ = tacit("decode", *args)
    assert (status, os.listdir()) == (2, ["in"])
    assert words in summary["error"]


def test_an_address_where_no_ray_listens_is_refused(tacit):
    write_latents(Path("in"), 1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, summary, _ = tacit("decode", "in", "-o", "out", "--ray", f"127.0.0.1:{unused.getsockname()[1]}")
    assert (status, os.listdir()) == (2, ["in"])
    assert "No Ray answers" in summary["error"]


@pytest.mark.parametrize(
    ("error", "status", "after"),
    [
        (RuntimeError("boom"), 1, ["failed", "written"]),
        (OSError(errno.ENOSPC, "No space left"), 1, ["failed", "pending"]),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), 1, ["failed", "pending"]),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), 1, ["failed", "pending"]),
        (KeyboardInterrupt(), 130, ["pending", "pending"]),
    ],
)
def test_keep_going_stops_only_for_what_would_fail_the_rest(tacit, monkeypatch, error, status, after):
    def write(destination, *args, original=Destination.write, **options):
        if destination.png_stem == "1":
            raise error
        original(destination, *args, **options)

    monkeypatch.setattr(Destination, "write", write)
    write_latents(Path("in"), 3)
    returned, summary, _ = tacit("decode", "in", "-o", "out", "--keep-going")
    assert (returned, statuses(summary)) == (status, ["written", *after])


def test_the_next_latent_is_read_while_one_is_written(tacit, monkeypatch):
    was_read, write = {name: threading.Event() for name in "012"}, Destination.write

    def read(path, check):
        was_read[path.stem].set()
        return latent_file.read_latent(path, check)

    def waiting_write(destination, *args, **options):
        if destination.png_stem == "0":
            assert was_read["1"].wait(60)
            assert not was_read["2"].is_set()
        write(destination, *args, **options)

    monkeypatch.setattr(decode, "read_latent", read)
    monkeypatch.setattr(Destination, "write", waiting_write)
    write_latents(Path("in"), 3)
    assert tacit("decode", "in", "-o", "out", "--keep-going")[0] == 0


def test_the_command_sets_the_codec_and_copies_the_latents_graph(tacit):
    graph = {"prompt": json.dumps({"1": {"text": '="a"\n'}}), "workflow": "{}"}
    latent_file.save_latent(latent_of(1, 8, 8), Path("a.latent"), graph | {"other": "private"})
    assert tacit("decode", "a.latent", "-o", "a.mp4", "--codec", "h265", "--bit-depth", "10", "--crf", "7")[0] == 0
    assert tacit("decode", "a.latent", "-o", "b.mp4", "--disable-metadata")[0] == 0
    with av.open("a.mp4") as tagged, av.open("b.mp4") as plain:
        assert {key: text for key, text in tagged.metadata.items() if key not in plain.metadata} == graph
        assert (tagged.streams.video[0].name, tagged.streams.video[0].pix_fmt) == ("hevc", "yuv420p10le")
    assert b"crf=7.0" in Path("a.mp4").read_bytes()


@pytest.mark.parametrize("held_bytes", [0, 2**20], ids=["streamed", "read ahead"])
def test_encoding_goes_on_past_bad_clips_and_resumes_without_opening_the_good(tacit, monkeypatch, held_bytes):
    monkeypatch.setattr(encode, "_HELD_BYTES", held_bytes)
    frames = moving_colours()
    write_pictures(Path("in"), ["gap0.png", "gap2.png", "hurt0.png", "hurt1.png", "still.png"], frames)
    Path("in/hurt1.png").write_text("damaged")
    video = write_video(Path("in/video.mp4"), frames)
    Path("in/cut.mp4").write_bytes(video.read_bytes()[:900])
    status, summary, _ = tacit("encode", "in", "-o", "out", "--keep-going")
    assert (status, summary["failed"], sorted(os.listdir("out"))) == (1, 3, ["still.latent", "video.latent"])
    expected = load_vae(VAE_FILE, "cpu").encode(open_clip(video).whole()[None])
    torch.testing.assert_close(load_latent("out/video.latent"), expected, atol=1e-4, rtol=0)

    opened, open_files = [], ClipFiles.open
    monkeypatch.setattr(ClipFiles, "open", lambda files, *args: opened.append(files.name) or open_files(files, *args))
    assert tacit("encode", "in", "-o", "out", "--keep-going", "--skip-existing")[1]["skipped"] == 2
    assert opened == ["gap", "hurt", "cut"]


def normalised(latent):
    mean, deviation = (torch.tensor(values).view(16, 1, 1, 1) for values in (STATISTICS.mean, STATISTICS.deviation))
    return (latent - mean) / deviation


@pytest.mark.parametrize(
    ("frames", "others"), [(16, []), (3, []), (3, ["latents_image_3x2x3_float32", "clip_float32"])]
)
def test_musubis_cache_decodes_as_one_normalised_clip(tacit, weights, frames, others):
    latent = latent_of(frames, 2, 3)
    tensors = {f"latents_{frames}x2x3_float32": normalised(latent[0])} | {
        key: torch.ones(20, 3, 2, 3) for key in others
    }
    save_file(tensors, "a.safetensors", {"architecture": "wan"})
    assert tacit("decode", "a.safetensors", "-o", "b.safetensors")[0] == 0
    expected = load_vae(weights, "cpu").decode(latent)
    torch.testing.assert_close(load_file("b.safetensors")["frames"], expected, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="Open it with `tacit decode`"):
        load_latent("a.safetensors")


def test_musubis_cache_for_another_vae_is_refused(tacit):
    save_file({"latents_1x2x3_bfloat16": torch.ones(16, 1, 2, 3)}, "a.safetensors", {"architecture": "hunyuan_video"})
    assert "cache for 'hunyuan_video'" in tacit("decode", "a.safetensors", "-o", "out")[1]["error"]


def test_musubis_cache_is_written_under_its_names_and_resumed(tacit):
    frames = moving_colours(6, 16, 32)
    write_pictures(Path("in"), ["my_cat.png", "narrow.png"], [frames[0], frames[0, :, :24]])
    video = write_video(Path("in/my_dog.mp4"), frames)
    words = "encode", "in", "-o", "cache", "--latent-format", "musubi", "--keep-going", "--skip-existing"
    assert "multiples of 16" in tacit(*words)[1]["items"][2]["error"]
    names = ["my_cat_0032x0016_wan.safetensors", "my_dog_00000-005_0032x0016_wan.safetensors"]
    assert sorted(os.listdir("cache")) == names
    with safe_open(Path("cache", names[1]), "pt") as file:
        sizes = {"width": "32", "height": "16", "frame_count": "5"}
        assert file.metadata() == {"architecture": "wan", "format_version": "1.0.1", **sizes}
        cached = file.get_tensor("latents_2x2x4_float32")
    expected = load_vae(VAE_FILE, "cpu").encode(open_clip(video).whole()[None])
    torch.testing.assert_close(cached, normalised(expected[0]), atol=1e-4, rtol=0)
    assert statuses(tacit(*words)[1]) == ["skipped", "skipped", "failed"]
    assert "cache_directory" in tacit(*words, "-o", "a.latent")[1]["error"]


def test_a_clips_earlier_cache_of_another_size_is_pointed_out(tacit, caplog):
    for width in (16, 16, 32):
        write_pictures(Path("in"), ["a.png"], moving_colours(1, 16, width))
        assert tacit("encode", "in", "-o", "cache", "--latent-format", "musubi")[0] == 0
    [warning] = tacit_warnings(caplog)
    assert "a_0016x0016_wan.safetensors" in warning
