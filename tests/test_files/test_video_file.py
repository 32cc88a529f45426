"""Reading videos as cameras, editors and other programs write them."""

import wave
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
import torch

from comfyui_tacit import InputError
from comfyui_tacit.files import video_file
from comfyui_tacit.files.clips import open_clip
from comfyui_tacit.files.frame_files import Destination
from comfyui_tacit.files.video_file import open_video

from support.media import MATRICES, moving_colours, noise, set_display_matrix, write_video

FRAMES = moving_colours()
FAST_START = {"movflags": "+faststart"}


def error_in_levels(clip, expected):
    assert clip.shape == expected.shape
    return np.abs(clip.whole().numpy() * 255 - expected)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "ffv1")])
def test_the_tagged_matrix_and_range_are_used(tmp_path, name, codec, matrix, full_range):
    tags = {"colorspace": MATRICES[matrix][2], "color_range": 1 + full_range}
    colours = {"matrix": matrix, "full_range": full_range, "tags": tags}
    path = write_video(tmp_path / name, FRAMES, codec, "yuv444p", options={"crf": "0"}, **colours)
    assert error_in_levels(open_clip(path, untagged_matrix="bt709"), FRAMES).max() < 2.5


def test_an_untagged_video_is_bt601_unless_the_user_knows_better(tmp_path):
    frames = moving_colours(1, 16, 1280)
    bt601, bt709 = (write_video(tmp_path / f"{m}.mkv", frames, "ffv1", "yuv444p", matrix=m) for m in ("bt601", "bt709"))
    assert error_in_levels(open_clip(bt601), frames).max() < 2.5
    assert error_in_levels(open_clip(bt709), frames).max() > 10
    assert error_in_levels(open_clip(bt709, "bt709"), frames).max() < 2.5
    assert "--untagged-matrix bt709" in open_clip(bt709).remarks[0]
    assert not open_clip(bt709, "bt709").remarks


@pytest.mark.parametrize(("suffix", "channels"), [(".mp4", 3), (".webm", 3), (".webm", 4), (".webp", 4)])
def test_what_decode_writes_comes_back(tmp_path, suffix, channels):
    frames = np.concatenate([FRAMES, FRAMES[..., :1]], axis=-1)[..., :channels]
    Destination(tmp_path / f"a{suffix}").write([torch.tensor(frames) / 255], (1, *frames.shape), Fraction(16))
    clip = open_clip(tmp_path / f"a{suffix}")
    assert error_in_levels(clip, frames).mean() < 2
    assert not clip.remarks


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "muxing"),
    [
        ("a.ts", "libx264", "yuv420p", {}),
        ("a.avi", "libx264", "yuv420p", {}),
        ("a.flv", "libx264", "yuv420p", {}),
        ("fragments.mp4", "libx264", "yuv420p", {"movflags": "frag_keyframe+empty_moov"}),
        ("recording.mkv", "libx264", "yuv420p", {"live": "1"}),
        ("ten bits.mp4", "libx264", "yuv420p10le", {}),
        ("a.mov", "prores_ks", "yuv422p10le", {}),
    ],
)
def test_frames_are_counted_whatever_the_header_says(tmp_path, name, codec, pixel_format, muxing):
    path = write_video(tmp_path / name, FRAMES, codec, pixel_format, muxing=muxing)
    assert error_in_levels(open_clip(path.rename(path.with_suffix(""))), FRAMES).mean() < 2


def test_frames_that_an_edit_list_hides_are_left_out(tmp_path):
    frames = moving_colours(12)
    path = write_video(tmp_path / "trimmed.mp4", frames, options={"g": "3", "bf": "0"}, first_time=-7)
    assert error_in_levels(open_clip(path), frames[7:]).mean() < 2


def test_deep_colour_and_alpha_are_kept(tmp_path):
    frames = np.random.default_rng(0).integers(0, 65536, (2, 8, 8, 3), np.uint16)
    deep = open_clip(write_video(tmp_path / "deep.mov", frames, "png", "rgb48be"))
    assert error_in_levels(deep, frames / 257).max() < 0.01
    frames = np.concatenate([FRAMES, FRAMES[..., 1:2]], axis=-1)
    transparent = open_clip(write_video(tmp_path / "alpha.mov", frames, "prores_ks", "yuva444p10le"))
    assert error_in_levels(transparent, frames).max() < 3


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), np.rot90(FRAMES, -1, (1, 2))),
        ((0, -1, 1, 0), np.rot90(FRAMES, 1, (1, 2))),
        ((-1, 0, 0, -1), np.rot90(FRAMES, 2, (1, 2))),
        ((-1, 0, 0, 1), FRAMES[:, :, ::-1]),
        ((0, 1, 1, 0), FRAMES.swapaxes(1, 2)),
    ],
)
def test_a_video_is_turned_as_players_show_it(tmp_path, matrix, shown):
    path = set_display_matrix(write_video(tmp_path / "a.mp4", FRAMES), *matrix)
    assert error_in_levels(open_clip(path), shown).mean() < 2


@pytest.mark.parametrize(
    ("tags", "words"), [({"color_trc": 18}, "is HDR"), ({"sample_aspect_ratio": Fraction(4, 3)}, "not square (4/3)")]
)
def test_what_players_would_show_otherwise_is_told(tmp_path, tags, words):
    [remark] = open_clip(write_video(tmp_path / "a.mp4", FRAMES, tags=tags)).remarks
    assert words in remark


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_reading_again_from_any_frame_gives_the_same_pixels(tmp_path, name):
    options = {"x264-params": "keyint=6:open-gop=1:b-adapt=0:scenecut=0"}
    clip = open_clip(write_video(tmp_path / name, moving_colours(20), options=options))
    in_order = [clip[frame] for frame in range(20)]
    assert all(torch.equal(clip[frame], in_order[frame]) for frame in reversed(range(20)))


def test_a_late_frame_is_decoded_from_its_key_frame_and_none_ahead(tmp_path, monkeypatch):
    options = {"x264-params": "keyint=10:scenecut=0"}
    clip = open_clip(write_video(tmp_path / "a.mp4", moving_colours(40), options=options))
    frames, decoded = [], video_file._decoded
    monkeypatch.setattr(video_file, "_decoded", lambda *args: (frames.append(f) or f for f in decoded(*args)))
    _ = clip[32], clip[33]
    assert len(frames) == 4


@pytest.mark.parametrize("name", ["take:1.mp4", "take%03d.mp4", "vidéo 動画.mp4"])
def test_a_name_is_no_protocol_or_pattern(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert open_clip(write_video(Path("a.mp4"), FRAMES).rename(name)).shape == FRAMES.shape


def test_a_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "a.mp4", FRAMES)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(InputError, match="no video or picture"):
        open_clip(tmp_path / "list.mp4")


@pytest.mark.parametrize("kept", [0.01, 0.5, 0.9])
@pytest.mark.parametrize(("name", "muxing"), [("a.mp4", {}), ("a.mp4", FAST_START), ("a.mkv", {}), ("a.avi", {})])
def test_a_cut_off_video_is_refused(tmp_path, name, muxing, kept):
    path = write_video(tmp_path / name, noise(20), muxing=muxing)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    for _ in range(2):  # PyAV hides a message that repeats.
        with pytest.raises(InputError, match=r"cut.off or damaged"):
            open_clip(path)
    assert av.logging.get_level() is None


def packet_positions(path):
    with av.open(str(path)) as container:
        return [packet.pos for packet in container.demux() if packet.size]


def test_an_mp4_that_ends_between_two_frames_is_refused(tmp_path):
    path = write_video(tmp_path / "a.mp4", noise(20), muxing=FAST_START)
    path.write_bytes(path.read_bytes()[: packet_positions(path)[19]])
    with pytest.raises(InputError, match="holds 19 of its 20 frames"):
        open_clip(path)


def test_an_avi_that_ends_between_two_frames_and_a_y4m_that_ends_within_one_are_refused(tmp_path):
    avi = write_video(tmp_path / "a.avi", noise(40), "mpeg4")
    y4m = write_video(tmp_path / "a.y4m", noise(4), "wrapped_avframe")
    assert (open_video(avi).shape[0], open_video(y4m).shape[0]) == (40, 4)
    with av.open(str(avi)) as container:
        last = list(container.demux())[19]
        ends = {avi: last.pos + last.size, y4m: y4m.stat().st_size - 100}
    for path, end in ends.items():
        path.write_bytes(path.read_bytes()[:end])
        with pytest.raises(InputError, match="cut-off"):
            open_video(path)


def test_colours_that_cannot_be_converted_name_the_file(tmp_path):
    with pytest.raises(InputError, match=r"a\.mp4 has colours .* Convert it to BT\.709"):
        open_video(write_video(tmp_path / "a.mp4", noise(1), tags={"colorspace": 14}))


def test_a_clip_that_is_not_being_read_keeps_no_threads(tmp_path):
    path = write_video(tmp_path / "a.mp4", noise(1, 256, 256))
    before = psutil.Process().num_threads()
    clips = [open_video(path) for _ in range(8)]
    assert psutil.Process().num_threads() < before + len(clips)


def test_skipping_frames_does_not_open_the_file_again(tmp_path):
    clip, starts = open_video(write_video(tmp_path / "a.mp4", noise(9))), []
    expected, frames_from = [clip[frame] for frame in range(9)], clip.frames_from
    clip.frames_from = lambda start: starts.append(start) or frames_from(start)
    assert all(torch.equal(clip[frame], expected[frame]) for frame in (0, 2, 4, 8))
    assert starts == [0]


@pytest.mark.parametrize("offset", [0, 20])
def test_a_hole_in_a_video_is_refused(tmp_path, offset):
    path = write_video(tmp_path / "a.mp4", noise(20), options={"coder": "cavlc"})
    content, start = bytearray(path.read_bytes()), packet_positions(path)[10] + offset
    content[start : start + 500] = bytes(500)
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged video"):
        open_clip(path)


def test_frames_that_change_size_are_refused(tmp_path):
    parts = [write_video(tmp_path / f"{width}.mpg", noise(3, 16, width), "mpeg2video") for width in (32, 48)]
    (tmp_path / "a.mpg").write_bytes(b"".join(part.read_bytes() for part in parts))
    with pytest.raises(InputError, match="changes from 32x16 to 48x16 at frame"):
        open_clip(tmp_path / "a.mpg")


def test_sound_alone_is_refused(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "w") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    with pytest.raises(InputError, match="no video stream"):
        open_clip(tmp_path / "a.wav")


def test_a_phones_heic_is_not_taken_for_a_video(tmp_path):
    with pytest.raises(InputError, match="Convert it to PNG"):
        open_clip(write_video(tmp_path / "a.mp4", FRAMES, muxing={"brand": "heic"}))


def test_a_video_that_is_replaced_after_its_check_is_refused(tmp_path):
    clip = open_clip(write_video(tmp_path / "a.mp4", FRAMES))
    write_video(tmp_path / "a.mp4", FRAMES[:2])
    with pytest.raises(InputError, match="changed while"):
        clip.whole()


def test_a_tag_in_an_old_code_page_is_no_damage(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES)
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe4vf"))
    assert open_video(path).shape == FRAMES.shape


def test_pyav_19_is_not_given_the_option_that_it_lost(tmp_path, monkeypatch):
    path, real = write_video(tmp_path / "a.mp4", FRAMES), av.open
    monkeypatch.setattr(av, "__version__", "19.1.0")
    monkeypatch.setattr(av, "open", lambda file, mode="r", container_options=None: real(file, mode))
    assert open_video(path).shape == FRAMES.shape


def test_only_an_mp4_is_given_mp4s_option(tmp_path, monkeypatch):
    """PyAV 19 warns of one that goes unused."""
    path, real, given = write_video(tmp_path / "a.mkv", FRAMES), av.open, []
    monkeypatch.setattr(av, "open", lambda *args, **keywords: given.append(str(keywords)) or real(*args, **keywords))
    open_video(path)
    assert "ignore_editlist" not in "".join(given)
