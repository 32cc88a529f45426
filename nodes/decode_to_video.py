"""The TacitDecodeToVideo node."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F

from ..comfyui import host
from ..comfyui.decoding import streamed
from ..comfyui.inputs import CATEGORY
from ..comfyui.rescue import keeping
from ..comfyui.vae_options import DECODE_INPUTS, options_from_inputs
from ..comfyui.video_output import frame_rate_of, graph_tags, video_from_file
from ..errors import InputError
from ..files.file_names import prefix_fault, with_dates
from ..files.frame_files import MAX_FPS, MIN_FPS, Destination, picture_shape
from ..files.soundtrack import Soundtrack
from ..files.writing.formats import CODEC_NAMES, MAX_CRF, VideoSettings
from ..log import warn
from ..vae.latent import video_member

_FORMATS = ["mp4", "webm", "mov"]
_DEFAULT_CRF = -1
_SECONDS_OUT_OF_STEP = 0.15
_TOOLTIPS = {
    "fps": "Frames per second. 0 follows the VAE: 16 for Wan 2.1's, which Wan 2.2 14B shares, and 24 for Wan 2.2 5B, "
    "HunyuanVideo and LTX. If the graph asks LTX for another rate, set the same here.",
    "filename_prefix": "The file's name in the output folder. A number is added, so no earlier file is replaced.",
    "format": "mp4 plays everywhere. webm is slower to write, and keeps transparency. mov is for editing programs.",
    "codec": "auto is h264 in mp4, vp9 in webm and prores in mov. h265 goes in mp4 or mov, and av1 in mp4 or webm. "
    "Those that end in _nvenc use the card's own encoder, or the CPU where that does not work.",
    "crf": "The quality: lower is better and larger. -1 takes a high quality for the codec, which is 16 for h264. "
    "The most is 51, or 63 for av1 and vp9. prores has no such setting.",
    "bit_depth": "10 bits keep gradients smooth, but fewer players take them. prores always has 10.",
}


def _soundtrack(audio: Mapping[str, Any], clips: int, clip_seconds: Fraction) -> Soundtrack:
    """A batch of sounds as long as the batch of clips gives each clip its own. A single sound plays across them."""
    waveform, rate = audio["waveform"], int(audio["sample_rate"])
    if waveform.ndim != 3 or len(waveform) not in (1, clips) or rate <= 0:
        raise InputError(
            f"The audio has shape {tuple(waveform.shape)} at {rate} Hz, and the latent has {clips} in its batch. "
            "Give one sound, or one for each clip."
        )
    if len(waveform) > 1:
        waveform = F.pad(waveform, (0, round(clip_seconds * rate) - waveform.shape[2]))
    return Soundtrack(torch.cat(waveform.unbind(), dim=1), rate)


def _remark_if_out_of_step(sound: Soundtrack, frames: int, rate: Fraction) -> None:
    """A VAE does not show the rate that its model was asked for, but sound that was made with the frames does."""
    seconds = sound.samples.shape[1] / sound.rate
    if seconds and abs(seconds - frames / rate) > _SECONDS_OUT_OF_STEP:
        warn(
            f"At this VAE's {rate} fps the frames last {float(frames / rate):.2f} s, and the sound lasts "
            f"{seconds:.2f} s. If one model made both, set fps to the rate that it was given."
        )


def _video_settings(container: str, codec: str, crf: int, bit_depth: int) -> VideoSettings:
    if container not in _FORMATS:
        raise InputError(f"There is no format {container!r}. Choose one of: {', '.join(_FORMATS)}.")
    settings = VideoSettings(codec, None if crf == _DEFAULT_CRF else crf, bit_depth)
    settings.check(container)
    return settings


def _frame_rate(fps: float) -> Fraction:
    # A linked input is not held to the widget's range.
    rate = Fraction(fps).limit_denominator(1001) if math.isfinite(fps) else Fraction(0)
    if not MIN_FPS <= rate <= MAX_FPS:
        raise InputError(f"{fps} is no frame rate. Set fps from {float(MIN_FPS)} to {MAX_FPS}, or 0 for the VAE's.")
    return rate


class TacitDecodeToVideo:
    DESCRIPTION = (
        "Decodes straight into a video file. Wan, LTX, HunyuanVideo 1.5 and SeedVR2 go a few "
        "frames at a time, so a long clip never fills RAM. Any other VAE decodes all at once."
    )
    CATEGORY = CATEGORY
    FUNCTION = "save"
    OUTPUT_NODE = True
    RETURN_TYPES = ("VIDEO",)
    OUTPUT_TOOLTIPS = ("The saved file, as Load Video would give it.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        def widget(name: str, kind: Any, default: Any, **limits: float) -> dict[str, Any]:
            return {name: (kind, {"default": default, **limits, "tooltip": _TOOLTIPS[name]})}

        return {
            "required": {
                "samples": ("LATENT", {"tooltip": "The latent from a sampler or from Load Latent."}),
                "vae": ("VAE", {"tooltip": "The VAE that belongs to the model which made the latent."}),
                **widget("fps", "FLOAT", 0.0, min=0.0, max=MAX_FPS, step=0.001),
                **widget("filename_prefix", "STRING", "video/Tacit"),
            },
            "optional": {
                "audio": ("AUDIO", {"tooltip": "Sound for the video. What outlasts the frames is cut off."}),
                **widget("format", _FORMATS, "mp4"),
                **DECODE_INPUTS,
                **widget("codec", list(CODEC_NAMES), "auto"),
                **widget("crf", "INT", _DEFAULT_CRF, min=_DEFAULT_CRF, max=MAX_CRF),
                **widget("bit_depth", "INT", 8, min=8, max=10, step=2),
            },
            "hidden": {"prompt": "PROMPT", "extra_pnginfo": "EXTRA_PNGINFO"},
        }

    @classmethod
    def VALIDATE_INPUTS(
        cls,
        filename_prefix: str | None = None,
        format: str | None = "mp4",
        codec: str | None = "auto",
        crf: int | None = _DEFAULT_CRF,
        bit_depth: int | None = 8,
    ) -> str | bool:
        """A bad choice should fail now, not after minutes of sampling. One that comes from a link is None here."""
        if format is not None and codec is not None:
            try:
                _video_settings(format, codec, _DEFAULT_CRF if crf is None else crf, bit_depth or 8)
            except InputError as error:
                return str(error)
        return filename_prefix is None or prefix_fault(with_dates(filename_prefix)) or True

    def save(
        self,
        samples: dict[str, Any],
        vae: host.VAE,
        fps: float,
        filename_prefix: str,
        audio: Mapping[str, Any] | None = None,
        format: str = "mp4",
        route: str = "auto",
        vram_budget: float = 0.0,
        decoder_seed: int = 0,
        algorithm: str = "auto",
        codec: str = "auto",
        crf: int = _DEFAULT_CRF,
        bit_depth: int = 8,
        prompt: Any = None,
        extra_pnginfo: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        with keeping(latent := video_member(samples["samples"])):
            rate = Fraction(frame_rate_of(vae)) if fps == 0 else _frame_rate(fps)
            if fault := prefix_fault(prefix := with_dates(filename_prefix)):
                raise InputError(fault)
            settings, tags = _video_settings(format, codec, crf, bit_depth), graph_tags(prompt, extra_pnginfo)
            options = options_from_inputs(route, vram_budget, decoder_seed, algorithm)
            with streamed(vae, latent, options) as (chunks, shape):
                clips, frames, height, width, _ = picture_shape(shape)
                sound = None if audio is None else _soundtrack(audio, clips, frames / rate)
                if sound and fps == 0:
                    _remark_if_out_of_step(sound, clips * frames, rate)
                prefix = prefix.replace("%width%", str(width)).replace("%height%", str(height))
                destination = Destination(host.new_output_path(prefix, f".{format}"), video=settings)
                destination.check(shape)
                destination.write(chunks, shape, rate, sound, tags)
        shown = {"images": [host.output_entry(destination.path)], "animated": (True,)}
        return {"ui": shown, "result": (video_from_file(destination.path),)}
