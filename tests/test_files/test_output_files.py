"""Frames written as video, pictures or a tensor."""

import itertools
import os
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from safetensors.torch import load_file

from comfyui_tacit.atomic import replacing
from comfyui_tacit.errors import InputError, TacitError
from comfyui_tacit.files.frame_files import FILE_SUFFIXES, Destination

from support.checks import tacit_warnings
from support.folders import refusing_new_files

# Saturated colours, which a wrong colour matrix or range moves by 20 levels and more.
COLOURS = torch.tensor([[1, 0, 0, 1], [0, 1, 0, 0.8], [0, 0, 1, 0.6], [0.1, 0.1, 0.1, 0.4], [0.9, 0.9, 0.2, 1]])


def write(destination, channels=3, fps=Fraction(16), count=5):
    frames = COLOURS[:count, None, None, :channels].expand(-1, 24, 40, -1)
    destination.check((1, *frames.shape))
    destination.write(frames.split(2), (1, *frames.shape), fps)
    return frames


def assert_levels(pictures, frames, levels):
    torch.testing.assert_close(torch.tensor(np.stack(pictures)).float(), frames * 255, rtol=0, atol=levels)


@pytest.mark.parametrize("suffix", [".mp4", ".webm", ".MP4"])
def test_video_keeps_frames_rate_and_colours(tmp_path, suffix):
    path = tmp_path / "new folder" / f"vidéo 動画{suffix}"
    frames = write(Destination(path), fps=Fraction(30000, 1001))
    with av.open(str(path)) as container:
        decoded = list(container.decode(video=0))
    assert [frame.time for frame in decoded] == pytest.approx([i * 1001 / 30000 for i in range(5)], abs=1e-3)
    assert {(frame.colorspace, frame.color_range) for frame in decoded} == {(1, 1)}
    assert_levels([frame.to_ndarray(format="rgb24", src_colorspace="ITU709") for frame in decoded], frames, 5)


@pytest.mark.parametrize("count", [1, 5])
def test_webp_keeps_frames_and_alpha(tmp_path, count):
    frames = write(Destination(tmp_path / "a.webp"), channels=4, count=count)
    with Image.open(tmp_path / "a.webp") as image:
        assert_levels([np.array(frame.convert("RGBA")) for frame in ImageSequence.Iterator(image)], frames, 5)


def test_webm_keeps_alpha(tmp_path):
    frames = write(Destination(tmp_path / "a.webm"), channels=4)
    # FFmpeg's default VP9 decoder drops alpha.
    decoder = av.CodecContext.create("libvpx-vp9", "r")
    with av.open(str(tmp_path / "a.webm")) as container:
        decoded = [frame for packet in container.demux(video=0) for frame in decoder.decode(packet)]
    assert_levels([frame.to_ndarray(format="rgba")[..., 3] for frame in decoded], frames[..., 3], 3)


def test_mp4_says_that_it_drops_alpha(tmp_path, caplog):
    write(Destination(tmp_path / "a.mp4"), channels=4)
    assert "no transparency" in tacit_warnings(caplog)[0]


@pytest.mark.parametrize("channels", [3, 4])
def test_pngs_are_rounded_to_the_nearest_level(tmp_path, channels):
    frames = write(Destination(tmp_path, "clip"), channels)
    assert_levels([np.array(Image.open(path)) for path in sorted(tmp_path.iterdir())], frames, 0.5001)


@pytest.mark.parametrize("side", [2, 3])
def test_channels_that_hold_a_square_of_pixels_are_spread_out(tmp_path, side):
    large = torch.rand(2, 4 * side, 6 * side, 3)
    frames = torch.nn.functional.pixel_unshuffle(large.movedim(-1, 1), side).movedim(1, -1)
    for destination in (Destination(tmp_path, "a"), Destination(tmp_path / "a.mp4")):
        destination.check((1, *frames.shape))
        destination.write([frames], (1, *frames.shape), Fraction(16))
    assert_levels([np.array(Image.open(path)) for path in sorted(tmp_path.glob("*.png"))], large, 0.5001)
    with av.open(str(tmp_path / "a.mp4")) as container:
        assert (container.streams.video[0].height, container.streams.video[0].width) == large.shape[1:3]


def test_frames_left_from_a_longer_clip_are_pointed_out(tmp_path, caplog):
    write(Destination(tmp_path, "clip"))
    write(Destination(tmp_path, "clip"), count=2)
    [warning] = tacit_warnings(caplog)
    assert "3 frames of an earlier clip, from clip_00002.png" in warning


def test_the_tensor_file_is_exact(tmp_path):
    frames = write(Destination(tmp_path / "a.safetensors"))
    assert torch.equal(load_file(tmp_path / "a.safetensors")["frames"], frames[None])


@pytest.mark.parametrize("suffix", [*FILE_SUFFIXES, None])
def test_a_failed_run_leaves_the_earlier_output_and_nothing_else(tmp_path, suffix):
    destination = Destination(tmp_path / f"a{suffix}") if suffix else Destination(tmp_path, "a")
    write(destination)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def interrupted():
        yield torch.rand(3, 24, 40, 3)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        destination.write(interrupted(), (1, 5, 24, 40, 3), Fraction(16))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def fail_moves(monkeypatch, error, numbers):
    counter, replace = itertools.count(), Path.replace

    def move(source, target):
        if next(counter) in numbers:
            raise error
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", move)


@pytest.mark.parametrize(("error", "raised"), [(PermissionError, TacitError), (KeyboardInterrupt, KeyboardInterrupt)])
@pytest.mark.parametrize("move", range(5))
def test_a_failure_while_moving_pngs_into_place_restores_the_earlier_clip(tmp_path, monkeypatch, error, raised, move):
    write(Destination(tmp_path, "a"), channels=4, count=2)
    (tmp_path / "a_00000.png").unlink()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    fail_moves(monkeypatch, error, [move])
    with pytest.raises(raised) as caught:
        write(Destination(tmp_path, "a"))
    if error is PermissionError:
        [kept] = tmp_path.glob("a-*")
        assert f"so they are in {kept}." in str(caught.value)
        assert sorted(os.listdir(kept)) == [f"a_0000{index}.png" for index in range(5)]
        shutil.rmtree(kept)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_earlier_pngs_that_cannot_be_restored_are_kept(tmp_path, monkeypatch):
    write(Destination(tmp_path, "a"), channels=4, count=1)
    before = (tmp_path / "a_00000.png").read_bytes()
    fail_moves(monkeypatch, PermissionError, range(2, 9))
    with pytest.raises(TacitError, match="Move its frames back"):
        write(Destination(tmp_path, "a"))
    assert [path.read_bytes() for path in tmp_path.glob(".earlier-*/*")] == [before]


def test_a_folder_with_a_frames_name_is_kept(tmp_path):
    (tmp_path / "a_00002.png" / "inside").mkdir(parents=True)
    with pytest.raises(TacitError, match=r"a_00002\.png"):
        write(Destination(tmp_path, "a"))
    [kept] = tmp_path.glob("a-*")
    assert len(os.listdir(kept)) == 5
    shutil.rmtree(kept)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a_00002.png", "inside"]


def test_a_folder_that_refuses_files_is_asked_only_once(tmp_path):
    with refusing_new_files(), pytest.raises(InputError, match="Cannot write in"):
        Destination(tmp_path / "a.mp4").check((1, 1, 8, 8, 3))


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no colon in a name")
def test_a_colon_in_a_relative_path_is_no_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Destination(Path("2025-01-31T12:30", "a.mp4")))
    assert (tmp_path / "2025-01-31T12:30" / "a.mp4").stat().st_size


@pytest.mark.skipif(os.name == "nt", reason="links need privileges on Windows")
def test_output_goes_through_a_link(tmp_path):
    (tmp_path / "real").write_text("earlier")
    (tmp_path / "link.safetensors").symlink_to("real")
    frames = write(Destination(tmp_path / "link.safetensors"))
    assert torch.equal(load_file(tmp_path / "real")["frames"], frames[None])


def test_what_cannot_be_written_is_refused_beforehand(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot write in"):
        Destination(tmp_path / "file" / "a.mp4").check((1, 1, 8, 8, 3))
    with pytest.raises(InputError, match="13 channels"):
        Destination(tmp_path / "a.mp4").check((1, 1, 8, 8, 13))
    with pytest.raises(InputError, match="16383"):
        Destination(tmp_path / "a.webp").check((1, 1, 8, 16384, 3))
    with pytest.raises(InputError, match="16384"):
        Destination(tmp_path / "a.mp4").check((1, 1, 16392, 8, 3))
    with pytest.raises(InputError, match="only even sizes"):
        Destination(tmp_path / "a.mp4").check((1, 1, 8, 9, 3))


@pytest.mark.parametrize("refused", [[0], [0, 1]], ids=["the old name", "every name"])
def test_a_finished_file_that_cannot_take_its_name_is_kept(tmp_path, monkeypatch, refused):
    (path := tmp_path / "a.safetensors").write_text("open in a player")
    fail_moves(monkeypatch, PermissionError(13, "Access is denied"), refused)
    if 1 in refused:
        monkeypatch.setattr(Path, "rename", Path.replace)
    with pytest.raises(TacitError, match="Access is denied") as raised:
        write(Destination(path))
    [kept] = tmp_path.glob("a-*.safetensors")
    assert str(kept) in str(raised.value)
    assert load_file(kept)["frames"].shape == (1, 5, 24, 40, 3)
    assert path.read_text() == "open in a player"


def test_a_finished_file_that_cannot_be_copied_either_is_kept_with_a_warning(tmp_path, monkeypatch):
    fail_moves(monkeypatch, PermissionError(13, "Access is denied"), range(3))
    monkeypatch.setattr(Path, "rename", Path.replace)
    monkeypatch.setattr("shutil.copyfile", Path.replace)
    with pytest.raises(TacitError, match="Rename it now") as raised:
        write(Destination(tmp_path / "a.safetensors"))
    [kept] = tmp_path.iterdir()
    assert str(kept) in str(raised.value)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
@pytest.mark.parametrize(("name", "stem"), [("a.mp4", None), ("a_00000.png", "a")])
def test_a_replaced_file_keeps_its_mode(tmp_path, name, stem):
    (path := tmp_path / name).touch(0o600)
    write(Destination(tmp_path, stem) if stem else Destination(path))
    assert path.stat().st_size
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(os.name == "nt", reason="Windows has no named pipes in folders")
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "a.webm")
    with pytest.raises(InputError, match="a pipe or a device"):
        write(Destination(tmp_path / "a.webm"))
    assert (tmp_path / "a.webm").is_fifo()


def test_a_file_that_has_vanished_is_not_said_to_be_kept(tmp_path):
    with pytest.raises(FileNotFoundError), replacing(tmp_path / "a.mp4"):
        pass
