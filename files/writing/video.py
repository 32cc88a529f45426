"""Writes a video file, with its sound and tags."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch

from ...errors import InputError
from ...log import warn, warn_once
from ..soundtrack import SoundEncoder, Soundtrack
from .background import write_in_background
from .formats import CODECS, CONTAINERS, VideoSettings
from .planes import converted, packed_bytes, yuv_planes

# Untagged video makes each player guess the matrix from the resolution. These are FFmpeg's numbers.
_BT709_LIMITED = {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 1}
_MAX_AV1_FPS = 240  # SVT-AV1's limit.


class _Encoder(NamedTuple):
    name: str
    pixel_format: str
    options: dict[str, str]

    def configure(self, context: Any, width: int, height: int) -> None:
        context.width, context.height, context.pix_fmt = width, height, self.pixel_format
        context.options = dict(self.options)
        # PyAV's default cuts each frame into slices, which is slower and makes larger files.
        context.thread_type, context.thread_count = "AUTO", 0
        if self.pixel_format != "bgra":
            context.options["chroma_sample_location"] = "left"
            for tag, value in _BT709_LIMITED.items():
                setattr(context, tag, value)


def _why_it_fails(encoder: _Encoder, width: int, height: int, fps: Fraction) -> str | None:
    """Only opening NVENC shows whether this card and driver have it, and take this size."""
    if encoder.name not in av.codecs_available:
        return "this PyAV lacks it"
    context: Any = av.CodecContext.create(encoder.name, "w")
    context.time_base, context.framerate = 1 / fps, fps
    encoder.configure(context, width, height)
    try:
        context.open()
    except av.FFmpegError as error:
        return str(error.strerror)
    return None


def _encoder(settings: VideoSettings, name: str, pixel_format: str, shape: tuple[int, ...], fps: Fraction) -> _Encoder:
    codec, (clips, frames, height, width, _) = CODECS[name], shape
    if name == "prores":
        return _Encoder(
            codec.encoder, pixel_format, {**codec.options, "profile": "4" if "444" in pixel_format else "3"}
        )
    if (crf := codec.default_crf if settings.crf is None else settings.crf) is None:
        return _Encoder(codec.encoder, pixel_format, dict(codec.options))
    if settings.wants_nvenc and codec.nvenc:
        # NVENC takes a quality of 0 for "none given", and 10 bits only in a layout of its own.
        options = {"preset": "p5", "rc": "vbr", "b": "0", "cq": str(max(1, crf))}
        nvenc = _Encoder(codec.nvenc, "p010le" if settings.bit_depth == 10 else pixel_format, options)
        if (reason := _why_it_fails(nvenc, width, height, fps)) is None:
            return nvenc
        warn_once(f"{nvenc.name} does not work here at {width}x{height} ({reason}), so the CPU writes {codec.title}.")
    if name == "av1" and fps > _MAX_AV1_FPS:
        raise InputError(f"AV1 is written at no more than {_MAX_AV1_FPS} fps. Lower the rate, or choose another codec.")
    options = {**codec.options, "crf": str(max(1, crf) if name == "av1" else crf)}  # SVT-AV1 reads 0 as NVENC does.
    if name == "h265" and clips * frames <= 2:
        options["x265-params"] += ":bframes=0"  # It would give so few frames random time stamps.
    return _Encoder(codec.encoder, pixel_format, options)


def _yuv_frame(planes: list[np.ndarray], pixel_format: str) -> av.VideoFrame:
    frame = av.VideoFrame(planes[0].shape[1], planes[0].shape[0], pixel_format)
    for target, values in zip(frame.planes, planes, strict=True):
        rows = np.frombuffer(memoryview(target), values.dtype).reshape(len(values), -1)
        rows[:, : values.shape[1]] = values
        rows[:, values.shape[1] :] = values[:, -1:]  # Some encoders read the padding.
    # ProRes takes its tags from each frame.
    for tag, value in _BT709_LIMITED.items():
        with contextlib.suppress(AttributeError):  # Older PyAV lacks two.
            setattr(frame, tag, value)
    return frame


def write_video(
    path: Path,
    kind: str,
    settings: VideoSettings,
    chunks: Iterable[torch.Tensor],
    shape: tuple[int, ...],
    fps: Fraction,
    sound: Soundtrack | None,
    tags: Mapping[str, str],
) -> None:
    """`kind` names the container."""
    *_, height, width, channels = shape
    holder, name, pixel_format = CONTAINERS[kind], settings.codec_in(kind), settings.pixel_format(kind, channels == 4)
    is_yuv = pixel_format.startswith("yuv")
    if channels == 4 and is_yuv and not pixel_format.startswith("yuva"):
        warn(
            f"{CODECS[name].title} holds no transparency, so the alpha channel is left out. "
            "ProRes, VP9 in 8 bits, WebP and PNG keep it."
        )
    encoder = _encoder(settings, name, pixel_format, shape, fps)

    with av.open(str(path), "w", format=kind, container_options=dict(holder.options)) as container:
        container.metadata.update(tags)
        stream: Any = container.add_stream(encoder.name, rate=fps)
        encoder.configure(stream.codec_context, width, height)
        if name == "h265":
            stream.codec_context.codec_tag = "hvc1"  # Apple's players take no other.
        track = SoundEncoder(container, holder.sound_codec, sound) if sound and holder.sound_codec else None
        container.start_encoding()  # What an encoder refuses, it refuses before anything is decoded.

        def encode(index: int, planes: list[np.ndarray]) -> None:
            if is_yuv:
                frame = _yuv_frame(planes, pixel_format)
            else:
                frame = av.VideoFrame.from_ndarray(planes[0], format="rgba" if channels == 4 else "rgb24")
            frame.pts, frame.time_base = index, 1 / fps
            container.mux(stream.encode(frame))
            if track:
                container.mux(track.packets_until((index + 1) / fps))

        convert = functools.partial(yuv_planes, pixel_format=pixel_format) if is_yuv else packed_bytes
        write_in_background(converted(chunks, convert), encode)
        container.mux(stream.encode())
        if track:
            container.mux(track.last_packets())
