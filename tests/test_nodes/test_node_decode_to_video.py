"""The TacitDecodeToVideo node."""

import errno
import json
import math

import av
import numpy as np
import pytest
import torch

from comfyui_tacit.errors import BudgetError, DecodeError, InputError
from comfyui_tacit.files.latent_file import load_latent
from comfyui_tacit.files.writing import video as video_writer
from comfyui_tacit.nodes.decode_to_video import TacitDecodeToVideo
from comfyui_tacit.runner.stock_nodes import FileVAE

from support.checks import tacit_warnings
from support.models import NARROW_HUNYUAN_15, latent_of, seeded_model
from support.node_calls import widget_defaults
from support.workflows import video_frames

LATENT = latent_of(3, 4, 6)


@pytest.fixture
def save(host_vae, tmp_path, monkeypatch):
    import folder_paths

    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))

    def run(latent=LATENT, vae=host_vae, **inputs):
        with torch.inference_mode():
            inputs = widget_defaults(TacitDecodeToVideo) | inputs
            [shown] = TacitDecodeToVideo().save({"samples": latent}, vae, **inputs)["ui"]["images"]
        return tmp_path / shown["subfolder"] / shown["filename"]

    return run


def tones(rate, seconds, *pitches):
    """(1, channels, samples), with one pitch in each channel."""
    times = torch.arange(round(rate * seconds)) / rate
    return 0.5 * torch.sin(2 * math.pi * torch.tensor(pitches)[None, :, None] * times)


def sound_in(path):
    with av.open(str(path)) as container:
        frames = list(container.decode(audio=0))
    return np.concatenate([frame.to_ndarray() for frame in frames], axis=1), frames[0].sample_rate


def pitches_of(samples, rate):
    return list(np.abs(np.fft.rfft(samples)).argmax(axis=1) * rate / samples.shape[1])


def assert_shows(path, images):
    # Video keeps colour at half the resolution, and these frames are noisy, so only brightness is compared.
    luma = np.array([0.2126, 0.7152, 0.0722])
    expected = images.flatten(0, -4).numpy() @ luma * 255
    assert np.abs(video_frames(path) @ luma - expected).mean() < 0.25 * expected.std()


def test_a_budget_tiles_and_leaves_the_video(save, host_vae, caplog):
    latent = latent_of(2, 16, 16)
    with caplog.at_level("INFO"):
        path = save(latent, vram_budget=0.004)
    assert "exact tiles" in caplog.text
    assert_shows(path, host_vae.decode(latent).detach())


def test_the_widgets_keep_their_order():
    assert list(widget_defaults(TacitDecodeToVideo)) == [
        "fps",
        "filename_prefix",
        "format",
        "route",
        "vram_budget",
        "decoder_seed",
        "algorithm",
        "codec",
        "crf",
        "bit_depth",
    ]


@pytest.mark.parametrize("container", ["mp4", "webm"])
def test_the_file_shows_the_stock_decoders_frames(save, host_vae, tmp_path, container):
    latent = latent_of(2, 4, 6, batch=2)
    path = save(latent, format=container, fps=29.97, filename_prefix="a/%width%x%height%")
    assert path == tmp_path / "a" / f"48x32_00001_.{container}"
    with torch.inference_mode():
        assert_shows(path, host_vae.decode(latent))
    with av.open(str(path)) as video:
        assert list(video.decode(video=0))[-1].time == pytest.approx(9 / 29.97, abs=1e-3)


def test_the_seed_reaches_the_decode(save, job_seeds):
    save(decoder_seed=2**64 - 1)
    assert job_seeds == [2**64 - 1]


def test_the_algorithm_reaches_the_decode(save, job_algorithms):
    save(algorithm="winograd")
    assert job_algorithms == ["winograd"]


def test_an_unknown_vae_decodes_the_stock_way(save, unknown_vae):
    latent = latent_of(1, 4, 6, batch=3, channels=4)[:, :, 0]
    assert video_frames(save(latent, unknown_vae)).shape == (3, 32, 48, 3)


def test_frames_are_written_while_later_ones_are_still_to_decode(save, engine_calls, monkeypatch):
    calls_at_frame, converted = [], video_writer.converted

    def watched(*args):
        for frame in converted(*args):
            calls_at_frame.append(len(engine_calls))
            yield frame

    monkeypatch.setattr(video_writer, "converted", watched)
    save(latent_of(40, 1, 1))
    assert calls_at_frame[0] < len(engine_calls) / 2


@pytest.mark.parametrize("container", ["mp4", "webm"])
@pytest.mark.parametrize(("rate", "seconds", "pitches"), [(44100, 5, [440, 880]), (12345, 0.5, [300])])
def test_sound_keeps_its_pitch_and_ends_with_the_frames(save, container, rate, seconds, pitches):
    audio = {"waveform": tones(rate, seconds, *pitches), "sample_rate": rate}
    path = save(fps=9, format=container, audio=audio)
    samples, saved_rate = sound_in(path)
    assert samples.shape[1] / saved_rate == pytest.approx(min(seconds, 1), abs=0.05)
    assert pitches_of(samples, saved_rate) == pytest.approx(pitches, abs=3)
    assert len(video_frames(path)) == 9


def test_each_clip_of_a_batch_gets_its_own_sound(save):
    audio = {"waveform": torch.cat([tones(16000, 3, 440), tones(16000, 3, 880)]), "sample_rate": 16000}
    samples, rate = sound_in(save(latent_of(2, 2, 2, batch=2), fps=5, audio=audio))
    assert pitches_of(samples[0, : 2 * rate].reshape(2, rate), rate) == pytest.approx([440, 880], abs=3)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"fps": -1.0}, "no frame rate"),
        ({"codec": "prores"}, "does not hold ProRes"),
        ({"fps": math.nan}, "no frame rate"),
        ({"format": "avi"}, "no format"),
        ({"filename_prefix": "../a"}, "outside the output folder"),
        ({"audio": {"waveform": torch.zeros(1, 3, 99), "sample_rate": 8000}}, "3 channels"),
        ({"audio": {"waveform": torch.zeros(2, 1, 99), "sample_rate": 8000}}, "one for each clip"),
        ({"audio": {"waveform": torch.full((1, 1, 99), math.nan), "sample_rate": 8000}}, "NaN"),
    ],
)
def test_bad_input_is_refused_before_decoding_and_the_latent_kept(save, engine_calls, tmp_path, inputs, words):
    with pytest.raises(InputError, match=rf"{words}.*saved as .*Tacit_00001_\.latent"):
        save(**inputs)
    assert not engine_calls
    assert torch.equal(load_latent(tmp_path / "latents/Tacit_00001_.latent"), LATENT)


@pytest.mark.parametrize("on_the_engine", [True, False])
def test_a_writer_that_fails_does_not_cost_the_latent(
    save, host_vae, unknown_vae, tmp_path, monkeypatch, on_the_engine
):
    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    latent, vae = (LATENT, host_vae) if on_the_engine else (latent_of(1, 4, 6, channels=4)[:, :, 0], unknown_vae)
    monkeypatch.setattr(av, "open", full_disk)
    with pytest.raises(DecodeError, match=r"No space left.*saved as"):
        save(latent, vae)
    [saved] = tmp_path.rglob("*.*")
    assert torch.equal(load_latent(saved), latent)


def test_a_latent_is_saved_once_and_a_broken_one_not_at_all(save, tmp_path):
    with pytest.raises(InputError, match="sampler"):
        save(LATENT * torch.nan)
    with pytest.raises(BudgetError):
        save(vram_budget=1e-6)
    assert [path.name for path in tmp_path.rglob("*.*")] == ["Tacit_00001_.latent"]


def test_sound_far_beyond_full_scale_is_clipped(save):
    samples, rate = sound_in(save(fps=9, audio={"waveform": tones(44100, 1, 440, 880) * 1e20, "sample_rate": 44100}))
    assert pitches_of(samples, rate) == pytest.approx([440, 880], abs=3)
    assert 0.5 < samples.std() < 1.1


def rate_and_tags(path):
    with av.open(str(path)) as file:
        return file.streams.video[0].average_rate, {name.lower(): text for name, text in file.metadata.items()}


@pytest.mark.parametrize("container", ["mp4", "webm", "mov"])
def test_the_graph_is_embedded_unless_metadata_is_disabled(save, monkeypatch, container):
    from comfy.cli_args import args

    graph = {"prompt": {"1": {"_meta": {"title": '="a"\n動画'}}}, "workflow": {"nodes": []}}
    inputs = {"format": container, "prompt": graph["prompt"], "extra_pnginfo": {"workflow": graph["workflow"]}}
    _, tags = rate_and_tags(save(audio={"waveform": tones(8000, 1, 440), "sample_rate": 8000}, **inputs))
    assert {name: json.loads(tags[name]) for name in graph} == graph
    monkeypatch.setattr(args, "disable_metadata", True)
    assert not graph.keys() & rate_and_tags(save(**inputs))[1].keys()


def test_the_frame_rate_follows_the_vae(save, host_vae):
    hunyuan = FileVAE(seeded_model(NARROW_HUNYUAN_15))
    assert rate_and_tags(save())[0] == 16
    assert rate_and_tags(save(latent_of(2, 1, 1, channels=32), hunyuan))[0] == 24
    assert rate_and_tags(save(latent_of(2, 1, 1, channels=32), hunyuan, fps=16.0))[0] == 16
    host_vae.first_stage_model.decoder.register_forward_hook(lambda *_: None)  # The engine no longer runs it.
    assert rate_and_tags(save())[0] == 16


@pytest.mark.parametrize(("seconds", "fps", "warnings"), [(9 / 16, 0, 0), (9 / 25, 0, 1), (9 / 25, 16, 0)])
def test_sound_that_suggests_another_frame_rate_is_pointed_out(save, caplog, seconds, fps, warnings):
    save(fps=fps, audio={"waveform": tones(8000, seconds, 440), "sample_rate": 8000})
    assert len(tacit_warnings(caplog)) == warnings


def test_the_output_is_a_video_that_comfyui_reads(save, host_vae):
    with torch.inference_mode():
        returned = TacitDecodeToVideo().save({"samples": LATENT}, host_vae, 12, "a", codec="h264", crf=4, bit_depth=10)
    [video] = returned["result"]
    assert (video.get_dimensions(), video.get_frame_rate(), video.get_bit_depth()) == ((48, 32), 12, 10)
    assert len(video.get_components().images) == 9


def test_a_codec_that_does_not_fit_is_refused_when_the_graph_is_queued():
    assert "Write mov" in TacitDecodeToVideo.VALIDATE_INPUTS("a", "mp4", "prores", -1, 8)
    assert TacitDecodeToVideo.VALIDATE_INPUTS("a", None, "prores", -1, 8) is True
    assert TacitDecodeToVideo.VALIDATE_INPUTS("a") is True
