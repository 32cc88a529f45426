"""Each codec's file, the conversion of colours, and the threads that compress."""

import ctypes
import math
import platform
import threading
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from PIL import Image

from comfyui_tacit import load_vae
from comfyui_tacit.errors import InputError
from comfyui_tacit.files.frame_files import Destination
from comfyui_tacit.files.soundtrack import Soundtrack
from comfyui_tacit.files.video_file import open_video
from comfyui_tacit.files.writing import background, planes, video
from comfyui_tacit.files.writing.formats import VideoSettings
from comfyui_tacit.files.writing.planes import converted, packed_bytes, yuv_planes
from comfyui_tacit.vae import streaming
from comfyui_tacit.vae.options import Options

from support.checks import tacit_warnings
from support.models import latent_of

FPS = Fraction(24000, 1001)
COLOURS = torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0], [1, 1, 1], [0.9, 0.9, 0.2], [0.3, 0.5, 0.7]])
FRAMES = COLOURS[:, None, None].expand(-1, 64, 72, -1)
TAGS = {"prompt": "=\"a\\b\"\n;#'é動画' ", "workflow": "=1+1" * 30_000}
# Container, codec, bits, and the name of FFmpeg's decoder.
KINDS = [
    ("mp4", "auto", 8, "h264"), ("mp4", "h264", 10, "h264"), ("mp4", "h265", 8, "hevc"), ("mov", "h265", 10, "hevc"),
    ("mp4", "av1", 8, "libdav1d"), ("webm", "av1", 10, "libdav1d"), ("webm", "auto", 8, "vp9"),
    ("mov", "auto", 10, "prores"),
]  # fmt: skip


def write(path, frames=FRAMES, sound=None, tags=None, **settings):
    destination = Destination(path, video=VideoSettings(**settings))
    destination.check((1, *frames.shape))
    destination.write(frames.split(5), (1, *frames.shape), FPS, sound, tags)
    return path


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc, to fill new memory")
@pytest.mark.parametrize(("container", "codec", "bits"), [kind[:3] for kind in KINDS])
def test_a_file_does_not_depend_on_what_memory_held_before(tmp_path, container, codec, bits):
    blots = torch.rand(2, 3, 12, 52, generator=torch.Generator().manual_seed(0))
    moving, rising = torch.nn.functional.interpolate(blots, (96, 416), mode="bilinear").movedim(1, -1)
    frames = torch.stack([moving.roll((-time, -3 * time), (0, 1)).lerp(rising, time / 30) for time in range(9)])
    set_filling, files = lambda byte: ctypes.CDLL(None).mallopt(-6, byte), set()  # M_PERTURB
    try:
        for byte in (0x01, 0xC0, 0xFF):
            set_filling(byte)
            files.add(write(tmp_path / f"a.{container}", frames, codec=codec, bit_depth=bits).read_bytes())
    finally:
        set_filling(0)
    assert len(files) == 1


def beep_at(seconds, rate=44100):
    times = torch.arange(rate) / rate
    return Soundtrack((torch.sin(2 * math.pi * 1000 * times) * ((times - seconds).abs() < 0.01))[None] * 0.8, rate)


def middle_of_the_beep(path):
    with av.open(str(path)) as container:
        pieces = [(f.time + np.arange(f.samples) / f.rate, f.to_ndarray()[0]) for f in container.decode(audio=0)]
    times, samples = map(np.concatenate, zip(*pieces, strict=True))
    return np.average(times, weights=samples.astype(float) ** 2)


@pytest.mark.parametrize(("container", "codec", "bits", "decoder"), KINDS)
def test_a_file_reads_back_with_its_frames_rate_colours_tags_and_sound(tmp_path, container, codec, bits, decoder):
    path = write(tmp_path / f"a.{container}", sound=beep_at(float(4 / FPS)), tags=TAGS, codec=codec, bit_depth=bits)
    with av.open(str(path)) as file:
        frames, context = list(file.decode(video=0)), file.streams.video[0].codec_context
        assert (context.name, context.format.components[0].bits) == (decoder, bits)
        assert (context.colorspace, context.color_primaries, context.color_trc, context.color_range) == (1, 1, 1, 1)
        assert {name: text for key, text in file.metadata.items() if (name := key.lower()) in TAGS} == TAGS
    assert [frame.time - frames[0].time for frame in frames] == pytest.approx([i / FPS for i in range(7)], abs=1e-3)
    assert middle_of_the_beep(path) == pytest.approx(frames[4].time, abs=0.002)
    assert (open_video(path).whole() - FRAMES).abs().max() < 8 / 255


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "h264"), ("a.mp4", "h265"), ("a.mp4", "av1"), ("a.mov", "auto")])
def test_a_grey_ramp_in_10_bits_has_more_than_256_levels(tmp_path, name, codec):
    ramp = torch.linspace(0, 1, 1024)[:, None].expand(2, 64, -1, 3)
    read = open_video(write(tmp_path / name, ramp, codec=codec, bit_depth=10)).whole()
    assert len(read[0, 0, :, 1].unique()) > 256
    assert (read - ramp).abs().max() < 2 / 255


def chroma_location(path):
    """PyAV does not show it, but FFmpeg's filter that describes frames does."""
    level = av.logging.get_level()
    with av.open(str(path)) as file, av.logging.Capture() as lines:
        graph = av.filter.Graph()
        graph.link_nodes(graph.add_buffer(file.streams.video[0]), graph.add("showinfo"), graph.add("buffersink"))
        graph.configure()
        graph.push(next(file.decode(video=0)))
        av.logging.set_level(av.logging.INFO)
        try:
            graph.pull()
        finally:
            av.logging.set_level(level)
    return "".join(text for *_, text in lines).partition(" cl:")[2].split()[0]


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "h264"), ("a.mp4", "h265"), ("a.mp4", "av1"), ("a.webm", "vp9")])
def test_colour_lies_where_the_file_says(tmp_path, name, codec):
    assert chroma_location(write(tmp_path / name, FRAMES[:1], codec=codec)) == "left"


def test_colour_is_sampled_on_even_columns_and_between_rows():
    blue = (torch.arange(8.0)[:, None] * 2 + torch.arange(8.0)) / 21
    _, chroma, _ = yuv_planes(blue[None, :, :, None] * torch.tensor([0, 0, 1]), "yuv420p10le")
    rows, columns = torch.tensor([[2.5], [4.5]]), torch.tensor([2, 4, 6])
    assert (chroma[0, 1:3, 1:] - (512 + 448 * (rows * 2 + columns) / 21)).abs().max() <= 0.5


def test_the_standards_colour_bars():
    bars = torch.tensor([[1.0, 1, 1], [0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]])[:, None, None]
    values = torch.stack(yuv_planes(bars, "yuv420p"), dim=-1).flatten(1).tolist()
    assert values == [[235, 128, 128], [16, 128, 128], [63, 102, 240], [173, 42, 26], [32, 240, 118]]


@pytest.mark.parametrize("channels", [1, 3])
def test_odd_sizes_and_grey_frames(tmp_path, channels):
    frames = FRAMES[:, :9, :7, :channels]
    assert (open_video(write(tmp_path / "a.webm", frames)).whole() - frames).abs().max() < 4 / 255


def test_prores_keeps_alpha(tmp_path):
    frames = torch.cat([FRAMES, torch.linspace(0, 1, 72)[:, None].expand(7, 64, -1, -1)], dim=-1)
    assert (open_video(write(tmp_path / "a.mov", frames)).whole() - frames).abs().max() < 2 / 255


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "h264"), ("a.mp4", "h265"), ("a.mp4", "av1"), ("a.webm", "vp9")])
def test_a_lower_crf_makes_a_larger_file(tmp_path, name, codec):
    noise = torch.rand(2, 64, 64, 3, generator=torch.Generator().manual_seed(0))
    best, poor = (write(tmp_path / name, noise, codec=codec, crf=crf).stat().st_size for crf in (0, 45))
    assert best > 2 * poor


@pytest.mark.parametrize("name", ["a.mp4", "a.webm", "a.mov"])
def test_the_same_frames_give_the_same_file(tmp_path, name):
    assert write(tmp_path / name).read_bytes() == write(tmp_path / name).read_bytes()


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("a.webm", {"codec": "h265"}, "Write mp4 or mov"),
        ("a.mp4", {"codec": "prores"}, "Write mov"),
        ("a.mp4", {"codec": "divx"}, "no codec 'divx'"),
        ("a.mp4", {"crf": 52}, "to 51"),
        ("a.mov", {"crf": 20}, "ProRes has no crf"),
        ("a.mp4", {"bit_depth": 12}, "Choose 8 or 10"),
        ("a.webp", {"bit_depth": 10}, "only 8 bits"),
        ("a.safetensors", {"crf": 20}, "for videos"),
        ("a.mp4", {"codec": "av1"}, "at least 64 pixels"),
        ("a.mp4", {"codec": "h265"}, "at least 64 pixels"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, name, settings, words):
    with pytest.raises(InputError, match=words):
        Destination(tmp_path / name, video=VideoSettings(**settings)).check((1, 1, 32, 32, 3))


def test_a_rate_that_av1_does_not_take_is_refused(tmp_path):
    destination, shape = Destination(tmp_path / "a.mp4", video=VideoSettings("av1")), (1, *FRAMES.shape)
    with pytest.raises(InputError, match="no more than 240"):
        destination.write([FRAMES], shape, Fraction(241))
    assert not list(tmp_path.iterdir())


def test_an_encoder_that_is_not_installed_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(av, "codecs_available", av.codecs_available - {"libx265"})
    with pytest.raises(InputError, match="no libx265"):
        write(tmp_path / "a.mp4", codec="h265")


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("codec", ["h264_nvenc", "h265_nvenc"])
def test_nvenc_writes_the_video_or_says_that_the_cpu_does(tmp_path, caplog, codec, bits):
    frames = COLOURS[:2, None, None].expand(-1, 160, 160, -1)
    path = write(tmp_path / "a.mp4", frames, codec=codec, bit_depth=bits)
    assert (open_video(path).whole() - frames).abs().max() < 4 / 255
    by_cpu = b"videolan.org" in path.read_bytes() or b"x265" in path.read_bytes()
    assert any("so the CPU writes" in warning for warning in tacit_warnings(caplog)) == by_cpu


def test_a_failure_on_the_writers_thread_stops_the_decode_and_leaves_nothing(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("disk full")

    monkeypatch.setattr(video, "_yuv_frame", fail)
    chunks = iter([FRAMES] * 100)
    with pytest.raises(OSError, match="disk full"):
        Destination(tmp_path / "a.mp4").write(chunks, (1, 700, 64, 72, 3), FPS)
    assert len(list(chunks)) > 80
    assert not list(tmp_path.iterdir())


def test_the_decode_runs_ahead_of_the_writer_but_only_so_far(monkeypatch):
    monkeypatch.setattr(background, "_WAITING_BYTES", 5 * 64 * 72 * 3)
    made, leads, is_ahead = [], [], threading.Event()

    def chunks():
        for index in range(40):
            made.append(index)
            if len(made) == 5:
                is_ahead.set()
            yield FRAMES[:1]

    def slow_write(index, _):
        assert is_ahead.wait(60)
        leads.append(len(made) - index)

    background.write_in_background(converted(chunks(), packed_bytes), slow_write)
    assert len(leads) == 40
    assert 5 <= max(leads) <= 6


def test_pngs_are_compressed_at_the_same_time_and_keep_their_order(tmp_path, monkeypatch):
    together, save = threading.Barrier(len(FRAMES), timeout=60), Image.Image.save
    monkeypatch.setattr("comfyui_tacit.files.writing.pngs.usable_cores", lambda: len(FRAMES))
    monkeypatch.setattr(Image.Image, "save", lambda *args, **options: (together.wait(), save(*args, **options)))
    Destination(tmp_path, "a").write([FRAMES], (1, *FRAMES.shape), FPS)
    read = np.stack([np.array(Image.open(path)) for path in sorted(tmp_path.iterdir())])
    assert np.array_equal(read, (FRAMES * 255).round().numpy())


@pytest.mark.parametrize(
    ("budget", "spare", "kind"), [(None, 2**30, "cuda"), (None, 2**10, "cpu"), (2**40, 2**30, "cpu")]
)
def test_the_gpu_converts_only_with_room_and_no_budget(weights, monkeypatch, budget, spare, kind):
    job = load_vae(weights, "cpu").job(latent_of(1, 2, 2), Options(budget=budget))
    job.route = SimpleNamespace(device=torch.device("cuda"))
    monkeypatch.setattr(streaming, "free_bytes", lambda _: job.wanted_bytes - job.resident_bytes + spare)
    assert streaming.frames_device(job).type == kind


def test_frames_are_not_lost_where_no_memory_can_be_pinned():
    class OnACard(torch.Tensor):
        is_cuda = True

        def to(self, *_, **__):
            raise RuntimeError("CUDA error: invalid argument")

    pictures = converted([FRAMES.as_subclass(OnACard)], packed_bytes)
    assert np.array_equal([picture.arrays()[0] for picture in pictures], (FRAMES * 255).round().numpy())


@pytest.mark.gpu
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv422p10le", "yuva444p10le"])
def test_the_gpu_converts_as_the_cpu_does(pixel_format):
    frames, arrived = torch.rand(9, 361, 641, 4), []

    def convert(chunk):
        if chunk.is_cuda:
            torch.cuda._sleep(50_000_000)  # A writer that did not wait for the copy would read nothing.
        return yuv_planes(chunk, pixel_format) + packed_bytes(chunk)

    pictures = planes.converted([frames.cuda()], convert)
    background.write_in_background(pictures, lambda _, arrays: arrived.append([a.astype(int) for a in arrays]))
    for got, expected in zip(zip(*arrived, strict=True), convert(frames), strict=True):
        difference = np.abs(np.stack(got) - expected.numpy())
        assert difference.max() <= 1
        assert difference.mean() < 1e-3
