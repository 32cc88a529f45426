"""The TacitDecodeToVideo node."""

import errno
import math

import av
import numpy as np
import pytest
import torch

from comfyui_tacit.errors import BudgetError, DecodeError, InputError
from comfyui_tacit.files import frame_files
from comfyui_tacit.files.latent_file import load_latent
from comfyui_tacit.nodes.decode_to_video import TacitDecodeToVideo

from support.models import latent_of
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
    calls_at_frame, byte_frames = [], frame_files._byte_frames

    def watched(chunks):
        for frame in byte_frames(chunks):
            calls_at_frame.append(len(engine_calls))
            yield frame

    monkeypatch.setattr(frame_files, "_byte_frames", watched)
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
        ({"fps": 0.0}, "no frame rate"),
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
