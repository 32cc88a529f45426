"""`tacit encode`, with the demo's trained VAE."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_tacit import load_vae
from comfyui_tacit.cli import main
from comfyui_tacit.demo.files import VAE_FILE
from comfyui_tacit.files.clips import open_clip
from comfyui_tacit.files.latent_file import load_latent
from comfyui_tacit.kernels.conv.torch_route import TorchMethod

from support.checks import tacit_warnings
from support.media import moving_colours, noise, write_pictures, write_video
from support.models import demo_latent_crop, save_latent

FRAMES = moving_colours()


@pytest.fixture
def tacit(tmp_path, monkeypatch):
    """Runs a command on the CPU, in a folder that holds a.mp4."""
    monkeypatch.chdir(tmp_path)
    write_video("a.mp4", FRAMES)
    return lambda command, *args: main([command, "--vae", str(VAE_FILE), "--device", "cpu", *map(str, args)])


@pytest.fixture(scope="module")
def vae():
    return load_vae(VAE_FILE, "cpu")


def assert_holds(path, expected):
    torch.testing.assert_close(load_latent(path), expected, atol=1e-4, rtol=0)


def test_a_video_gives_the_librarys_latent_and_its_losses_are_told(tacit, vae, capsys, caplog):
    video = write_video(Path("b.mp4"), moving_colours(7, 20, 26))
    assert tacit("encode", video, "-o", "new/b.latent") == 0
    printed, (dropped, cropped) = capsys.readouterr(), tacit_warnings(caplog)
    assert "24x16, 5 frames, route torch in fp32" in printed.out
    assert "5/5" in printed.err
    assert "b.mp4: Wan 2.1 encodes 4n+1 frames, so the last 2 of the 7 frames are dropped" in dropped
    assert "26x20 is cropped to 24x16" in cropped
    assert_holds("new/b.latent", vae.encode(open_clip(video).whole()[None]))


def test_a_budget_tiles_and_leaves_the_latent(tacit, vae, capsys):
    video = write_video(Path("b.mp4"), noise(5, 64, 96), options={"g": "3"})
    assert tacit("encode", video, "-o", "b.latent", "--vram-budget", "10MiB") == 0
    assert "exact tiles" in capsys.readouterr().out
    assert_holds("b.latent", vae.encode(open_clip(video).whole()[None]))


@pytest.mark.parametrize(("written", "read"), [("demo.mp4", "demo.mp4"), ("frames/", "frames")])
def test_the_demo_clip_survives_a_round_trip(tacit, vae, written, read):
    latent = demo_latent_crop(2, 6, 6)
    assert tacit("decode", save_latent(latent, "demo.latent"), "-o", written) == 0
    assert tacit("encode", read, "-o", "again") == 0
    before, after = vae.decode(latent), vae.decode(load_latent("again/demo.latent"))
    assert before.std() > 0.1
    assert -10 * (before - after).square().mean().log10() > 30


def test_the_latent_format_holds_in_both_commands(tacit, vae):
    plain = vae.encode(pixels := open_clip(Path("a.mp4")).whole()[None])
    assert tacit("encode", "a.mp4", "-o", "a.latent", "--latent-format", "diffusers") == 0
    assert_holds("a.latent", vae.encode(pixels, latent_format="diffusers"))
    assert (load_latent("a.latent") - plain).abs().max() > 0.5
    assert tacit("decode", "a.latent", "-o", "a.safetensors", "--latent-format", "diffusers") == 0
    torch.testing.assert_close(load_file("a.safetensors")["frames"], vae.decode(plain), atol=1e-4, rtol=0)


def test_several_clips_get_a_latent_each_and_a_folders_meaning_is_told(tacit, vae, capsys):
    write_pictures(Path("set"), ["v1.5.png", "v1.6.png"], FRAMES[:2])
    assert tacit("encode", "a.mp4", "set", "-o", "out/x.latent") == 0
    assert sorted(os.listdir("out")) == ["x-a.latent", "x-v1.5.latent", "x-v1.6.latent"]
    assert "set: 2 files get a latent each. `--pictures clip`" in capsys.readouterr().out
    assert_holds("out/x-v1.6.latent", vae.encode(torch.tensor(FRAMES[None, 1:2])))
    assert tacit("encode", "set", "-o", "joined", "--pictures", "clip") == 0
    assert os.listdir("joined") == ["set.latent"]


def test_the_untagged_matrix_and_the_algorithm_reach_the_encode(tacit, vae, job_algorithms):
    assert tacit("encode", "a.mp4", "-o", "a.latent", "--untagged-matrix", "bt709", "--algorithm", "direct") == 0
    assert set(job_algorithms) == {"direct"}
    assert_holds("a.latent", vae.encode(open_clip(Path("a.mp4"), "bt709").whole()[None]))


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["absent.mp4"], "Cannot read absent.mp4"),
        (["empty.mp4"], "empty.mp4 is empty"),
        (["cut.mp4"], "cut.mp4 is cut off or damaged"),
        (["small.png"], "small.png: The frames are 24x7"),
        (["taken.latent"], "holds no video or picture"),
        ([os.devnull], "a pipe or a device"),
        (["a.png"], "a.mp4 and a.png have the same name"),
        (["-o", "out.mp4"], "Cannot write .mp4 files"),
        (["-o", "a.png/out.latent"], "Cannot write in a.png"),
        (["taken.png", "-o", "."], "Cannot write taken.latent"),
        (["video.latent", "-o", "."], "one of the inputs"),
        (["--vram-budget", "1KiB"], "needs at least"),
        (["--route", "sm90"], "NVIDIA card"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_before_anything_is_encoded(tacit, capsys, engine_calls, args, words):
    write_pictures(Path(), ["a.png", "taken.png", "small.png"], [FRAMES[0], FRAMES[0], FRAMES[0, :7]])
    for name, size in {"empty.mp4": 0, "cut.mp4": 900, "video.latent": None}.items():
        Path(name).write_bytes(Path("a.mp4").read_bytes()[:size])
    Path("taken.latent").mkdir()
    before = sorted(os.listdir())
    assert tacit("encode", "-o", "out", "a.mp4", *args) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line
    assert (sorted(os.listdir()), engine_calls) == (before, [])


def test_a_vae_that_cannot_take_the_pictures_is_refused(tacit, vae_file, capsys):
    assert tacit("encode", "a.mp4", "-o", "out", "--vae", vae_file) == 2
    assert f"Cannot encode with {vae_file}" in capsys.readouterr().err
    weights = load_file(VAE_FILE)
    save_file(weights | {"encoder.conv1.weight": weights["encoder.conv1.weight"][:, :1].clone()}, "grey.safetensors")
    assert tacit("encode", "a.mp4", "-o", "out", "--vae", "grey.safetensors") == 2
    assert "a.mp4: The pixels have 3 channels" in capsys.readouterr().err


def test_ctrl_c_keeps_the_earlier_latent(tacit, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(TorchMethod, "convolve", interrupt)
    Path("a.latent").write_text("earlier")
    assert tacit("encode", "a.mp4", "-o", "a.latent") == 130
    assert (sorted(os.listdir()), Path("a.latent").read_text()) == (["a.latent", "a.mp4"], "earlier")
