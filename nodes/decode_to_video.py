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
from ..errors import InputError
from ..files.file_names import prefix_fault, with_dates
from ..files.frame_files import MAX_FPS, MIN_FPS, Destination
from ..files.soundtrack import Soundtrack
from ..vae.latent import video_member

_FORMATS = ["mp4", "webm"]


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


def _frame_rate(fps: float) -> Fraction:
    # A linked input is not held to the widget's range.
    rate = Fraction(fps).limit_denominator(1001) if math.isfinite(fps) else Fraction(0)
    if not MIN_FPS <= rate <= MAX_FPS:
        raise InputError(f"{fps} is no frame rate. Set fps from {float(MIN_FPS)} to {MAX_FPS}.")
    return rate


class TacitDecodeToVideo:
    DESCRIPTION = (
        "Decodes straight into a video file. Wan 2.1, Wan 2.2, Qwen-Image, LTX and HunyuanVideo 1.5 go a few "
        "frames at a time, so a long clip never fills RAM. Any other VAE decodes all at once."
    )
    CATEGORY = CATEGORY
    FUNCTION = "save"
    OUTPUT_NODE = True
    RETURN_TYPES = ()

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        fps = "Frames per second. Wan 2.1 and Wan 2.2 14B make 16; Wan 2.2 5B and HunyuanVideo 24; LTX 24 or 25."
        prefix = "The file's name in the output folder. A number is added, so no earlier file is replaced."
        container = "mp4 (H.264) plays everywhere. webm (VP9) is slower to write, and keeps transparency."
        return {
            "required": {
                "samples": ("LATENT", {"tooltip": "The latent from a sampler or from Load Latent."}),
                "vae": ("VAE", {"tooltip": "The VAE that belongs to the model which made the latent."}),
                "fps": (
                    "FLOAT",
                    {"default": 16.0, "min": float(MIN_FPS), "max": MAX_FPS, "step": 0.001, "tooltip": fps},
                ),
                "filename_prefix": ("STRING", {"default": "video/Tacit", "tooltip": prefix}),
            },
            "optional": {
                "audio": ("AUDIO", {"tooltip": "Sound for the video. What outlasts the frames is cut off."}),
                "format": (_FORMATS, {"default": "mp4", "tooltip": container}),
                **DECODE_INPUTS,
            },
        }

    @classmethod
    def VALIDATE_INPUTS(cls, filename_prefix: str | None = None) -> str | bool:
        """A bad name should fail now, not after minutes of sampling. One that comes from a link is None here."""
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
    ) -> dict[str, Any]:
        with keeping(latent := video_member(samples["samples"])):
            rate = _frame_rate(fps)
            if fault := prefix_fault(prefix := with_dates(filename_prefix)):
                raise InputError(fault)
            if format not in _FORMATS:
                raise InputError(f"There is no format {format!r}. Choose one of: {', '.join(_FORMATS)}.")
            options = options_from_inputs(route, vram_budget, decoder_seed, algorithm)
            with streamed(vae, latent, options) as (chunks, shape):
                clips, frames, height, width, _ = shape
                sound = None if audio is None else _soundtrack(audio, clips, frames / rate)
                prefix = prefix.replace("%width%", str(width)).replace("%height%", str(height))
                destination = Destination(host.new_output_path(prefix, f".{format}"))
                destination.check(shape)
                destination.write(chunks, shape, rate, sound)
        return {"ui": {"images": [host.output_entry(destination.path)], "animated": (True,)}}
