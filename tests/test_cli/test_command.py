"""The `tacit` command."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from comfyui_tacit.benchmarks.harness.rivals import reference_frames
from comfyui_tacit.cli import main
from comfyui_tacit.files.tensor_file import TensorFile
from comfyui_tacit.files.writing import pngs
from comfyui_tacit.kernels.conv.torch_route import TorchMethod

from support.checks import assert_same_pixels
from support.models import latent_of, save_latent
from support.workflows import video_frames

LATENT = latent_of(2, 2, 3)


@pytest.fixture
def decode(vae_file, tmp_path, monkeypatch):
    """Runs `tacit decode` on the CPU, in a folder that holds a.latent."""
    monkeypatch.chdir(tmp_path)
    save_latent(LATENT, "a.latent")
    return lambda *args: main(["decode", "--vae", str(vae_file), "--device", "cpu", *args])


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_decode_writes_the_frames_and_reports_progress_and_route(decode, weights, capsys):
    assert decode("a.latent", "-o", "out.safetensors") == 0
    assert_same_pixels(load_file("out.safetensors")["frames"], reference_frames(weights, LATENT))
    printed = capsys.readouterr()
    assert "24x16, 5 frames, route torch in fp32" in printed.out
    assert "5/5" in printed.err


def test_a_budget_tiles_and_leaves_the_pixels(decode, weights, capsys):
    latent = latent_of(2, 16, 16)
    assert decode(str(save_latent(latent, "b.latent")), "-o", "out.safetensors", "--vram-budget", "4MiB") == 0
    assert_same_pixels(load_file("out.safetensors")["frames"], reference_frames(weights, latent))
    assert "exact tiles" in capsys.readouterr().out


def test_the_seed_reaches_the_decode(decode, job_seeds):
    assert decode("a.latent", "-o", "out.safetensors", "--seed", "7") == 0
    assert set(job_seeds) == {7}


@pytest.mark.parametrize(("args", "algorithm"), [([], "auto"), (["--algorithm", "winograd"], "winograd")])
def test_the_algorithm_reaches_the_decode(decode, job_algorithms, args, algorithm):
    assert decode("a.latent", "-o", "out.safetensors", *args) == 0
    assert set(job_algorithms) == {algorithm}


def test_a_budget_needs_its_unit(decode, capsys):
    with pytest.raises(SystemExit, match="2"):
        decode("a.latent", "-o", "out.mp4", "--vram-budget", "2")
    assert "such as 2GiB" in capsys.readouterr().err


def test_several_latents_get_an_output_each(decode, tmp_path):
    save_latent(LATENT[:, :, :1], "b.latent")
    assert decode("a.latent", "b.latent", "-o", "videos/clip.mp4") == 0
    assert decode("a.latent", "b.latent", "-o", "pictures") == 0
    assert names_in(tmp_path / "videos") == ["clip-a.mp4", "clip-b.mp4"]
    assert names_in(tmp_path / "pictures") == [*(f"a_0000{i}.png" for i in range(5)), "b_00000.png"]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["absent.latent", "-o", "out.mp4"], "Cannot read absent.latent"),
        (["a.latent", "wide.safetensors", "-o", "out.mp4"], "wide.safetensors: The latent has 48 channels"),
        (["a.latent", "-o", "out.avi"], "Cannot write .avi"),
        (["a.latent", "./a.latent", "-o", "out.mp4"], "same name"),
        (["wide.safetensors", "-o", "wide.safetensors"], "one of the inputs"),
        (["a.latent", "-o", "out.mp4", "--route", "sm90"], "NVIDIA card"),
        (["a.latent", "-o", "out.mp4", "--vram-budget", "1KiB"], "needs at least 0.01 GiB"),
        (["a.latent", "-o", ""], "no name"),
        (["a.latent", "-o", ".mp4"], "no name"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_before_anything_is_written(decode, tmp_path, capsys, args, words):
    save_latent(latent_of(1, 2, 2, channels=48), "wide.safetensors")
    assert decode(*args) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line
    assert names_in(tmp_path) == ["a.latent", "wide.safetensors"]


@pytest.mark.parametrize("fps", ["0", "-1", "nan", "1/0", "fast"])
def test_a_bad_frame_rate_is_refused(decode, capsys, fps):
    with pytest.raises(SystemExit, match="2"):
        decode("a.latent", "-o", "out.mp4", f"--fps={fps}")
    assert "no frame rate" in capsys.readouterr().err


@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.parametrize(("error", "status"), [(RuntimeError("boom"), 1), (KeyboardInterrupt(), 130)])
def test_a_failure_while_running(decode, tmp_path, monkeypatch, capsys, error, status, verbose):
    def fail(*args):
        raise error

    monkeypatch.setattr(TorchMethod, "convolve", fail)
    assert decode("a.latent", "-o", "out.mp4", *["--verbose"] * verbose) == status
    assert ("Traceback" in capsys.readouterr().err) == (verbose and status == 1)
    assert names_in(tmp_path) == ["a.latent"]


def test_bench_says_that_it_needs_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "decode"]) == 2
    assert "needs a CUDA GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["families"], "--comfyui DIR"),
        (["winograd"], "--comfyui DIR"),
        (["--family", "Mochi"], "--comfyui DIR"),
        (["decode", "--family", "Mochi"], "--family is for the families suite"),
        (["families", "--size", "64x64x5"], "--size is for the decode suite"),
    ],
)
def test_bench_refuses_options_that_do_not_suit_the_suite(monkeypatch, capsys, args, words):
    monkeypatch.delenv("COMFYUI_DIR", raising=False)
    assert main(["bench", *args]) == 2
    assert words in capsys.readouterr().err


def test_bench_lists_the_families_when_given_an_unknown_one(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "families", "--family", "LTX"])
    assert "LTX 2.3" in capsys.readouterr().err


@pytest.mark.parametrize("fps", ["1e99999999", "1e-99999999", "1/1e99999999", "nan"])
def test_a_frame_rate_beyond_all_numbers_is_refused(decode, capsys, fps):
    with pytest.raises(SystemExit, match="2"):
        decode("a.latent", "-o", "out.mp4", "--fps", fps)
    assert "is no frame rate" in capsys.readouterr().err


def test_a_latent_of_the_wrong_shape_is_refused_before_it_is_read(decode, capsys, monkeypatch):
    read = TensorFile.read
    monkeypatch.setattr(TensorFile, "read", lambda file, keys: None if file.path.stem == "b" else read(file, keys))
    assert decode(str(save_latent(torch.ones(20, 20), "b.latent")), "-o", "out.mp4") == 2
    assert "b.latent: The latent has shape (20, 20)" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [[], ["--vram-budget", "1GiB"]], ids=["converted there", "within a budget"])
def test_pictures_from_the_gpu_are_its_frames_rounded(decode, tmp_path, monkeypatch, budget):
    devices, packed_bytes = set(), pngs.packed_bytes
    monkeypatch.setattr(pngs, "packed_bytes", lambda frames: devices.add(frames.device.type) or packed_bytes(frames))
    latent = str(save_latent(latent_of(9, 12, 20), "b.latent"))
    for output in ("b.safetensors", "pictures", "b.mp4"):
        assert decode(latent, "-o", output, "--device", "cuda", *budget) == 0
    frames = load_file("b.safetensors")["frames"][0] * 255
    pictures = np.stack([np.array(Image.open(path)) for path in sorted((tmp_path / "pictures").iterdir())])
    assert np.array_equal(pictures, frames.round().numpy())
    assert devices == {"cpu" if budget else "cuda"}
    luma = (video_frames("b.mp4") - frames.numpy()) @ [0.2126, 0.7152, 0.0722]
    assert np.abs(luma).mean() < 8
