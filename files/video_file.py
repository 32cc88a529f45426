"""Reads a video a few frames at a time, upright and as RGB or RGBA."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from ..errors import InputError
from .file_clip import FileClip, Frames, checking
from .video_container import check_whole, damaged, opened_video

# FFmpeg's numbers for colour tags. For these matrices its converter has the same ones.
MATRICES = {"bt601": 5, "bt709": 1}
_UNTAGGED, _HDR_CURVES = 2, (16, 18)
# Bilinear, with colour at full width and exact rounding. The default darkens a picture by a level or so.
_CAREFULLY = 0x2 | 0x2000 | 0x40000 | 0x80000
# FFmpeg's own decoders skip the alpha that WebM keeps beside the frames.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


def _decoded(path: Path, key_time: int | None = None) -> Iterator[av.VideoFrame]:
    """From the start, or from the key frame with this time stamp. Seeking would miss it in some kinds of file."""
    with opened_video(path) as (container, video):
        decoder: Any = video.codec_context
        if decoder.name in _ALPHA_DECODERS and "alpha_mode" in map(str.lower, video.metadata):
            decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
        decoder.thread_type = av.codec.context.ThreadType.AUTO

        def is_early(item: av.Packet | av.VideoFrame) -> bool:
            return key_time is not None and item.pts != key_time

        packets = (packet for packet in itertools.dropwhile(is_early, container.demux(video)) if packet.size)
        frames = itertools.chain.from_iterable(map(decoder.decode, itertools.chain(packets, [None])))
        yield from itertools.dropwhile(is_early, frames)


class _Pixels:
    """Turns frames into tensors, all in the form that suits the first."""

    def __init__(self, first: av.VideoFrame, untagged_matrix: str) -> None:
        parts = first.format.components
        has_alpha = any(part.is_alpha for part in parts)
        # FFmpeg 8 garbles packed 16-bit RGB that has colour at full width, so deep frames become planes.
        formats = ("gbrp16le", "gbrapf32le") if any(part.bits > 8 for part in parts) else ("rgb24", "rgba")
        self._format = formats[has_alpha]
        self._untagged_matrix = MATRICES[untagged_matrix]
        # A phone stores what its sensor saw, and a matrix that turns or mirrors it for display.
        matrix = first.side_data.get("DISPLAYMATRIX")
        x_to_x, x_to_y, _, y_to_x, y_to_y = np.frombuffer(matrix, np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._transposes = abs(x_to_y) > abs(x_to_x)
        directions = (x_to_y, y_to_x) if self._transposes else (y_to_y, x_to_x)
        self._flipped_axes = [axis for axis, direction in enumerate(directions) if direction < 0]

    def __call__(self, converter: VideoReformatter, frame: av.VideoFrame) -> torch.Tensor:
        """A converter owns threads, so it lasts only as long as a reading does."""
        # Older PyAV heeds the frame's tags only if they are spelt out and differ from the target's.
        values = converter.reformat(
            frame,
            format=self._format,
            src_colorspace=self._untagged_matrix if frame.colorspace == _UNTAGGED else frame.colorspace,
            dst_colorspace=MATRICES["bt601"],
            src_color_range=frame.color_range,
            interpolation=_CAREFULLY,
        ).to_ndarray()
        picture = torch.from_numpy(values / np.float32(65535) if values.dtype == np.uint16 else values)
        return (picture.transpose(0, 1) if self._transposes else picture).flip(self._flipped_axes)


def _remarks(path: Path, first: av.VideoFrame, untagged_matrix: str | None) -> Iterator[str]:
    is_hd = first.width >= 1280 or first.height > 576
    if first.colorspace == _UNTAGGED and not first.format.is_rgb and is_hd and not untagged_matrix:
        yield (
            "It names no colour matrix, so it is read as BT.601, as ComfyUI writes and reads it. "
            "Players would take BT.709 at this size, as `tacit encode --untagged-matrix bt709` does."
        )
    with opened_video(path) as (_, video):
        if video.codec_context.color_trc in _HDR_CURVES:
            yield "It is HDR and is not tone-mapped, so it will look pale. Convert it to SDR first."
        if video.sample_aspect_ratio and video.sample_aspect_ratio != 1:
            yield f"Its pixels are not square ({video.sample_aspect_ratio}), and it is not stretched as players do."


def open_video(path: Path, untagged_matrix: str | None = None) -> FileClip:
    """Every frame is decoded once, so that they are counted and damage shows now."""
    check_whole(path)
    first, times, key_frames = None, [], []
    for index, frame in enumerate(checking(path, _decoded(path), "frame")):
        first = first or frame
        if frame.is_corrupt:
            raise damaged(path, f"frame {index} has errors")
        if (frame.width, frame.height) != (first.width, first.height):
            raise InputError(
                f"{path} changes from {first.width}x{first.height} to {frame.width}x{frame.height} at frame {index}. "
                "Scale it to one size, or cut it there."
            )
        if index and frame.key_frame and frame.pict_type == PictureType.I:
            key_frames.append(index)
        times.append(frame.pts)
    if first is None:
        raise InputError(f"{path} has no frames. Export it again.")
    has_usable_times = None not in times and len(set(times)) == len(times)
    starts = [0, *key_frames] if has_usable_times else [0]
    pixels = _Pixels(first, untagged_matrix or "bt601")

    def frames_from(start: int) -> Frames:
        key = starts[bisect.bisect(starts, start) - 1]
        frames = itertools.islice(_decoded(path, times[key] if key else None), start - key, None)
        yield from map(functools.partial(pixels, VideoReformatter()), frames)

    try:
        shape = (len(times), *pixels(VideoReformatter(), first).shape)
    except av.FFmpegError as error:
        raise InputError(
            f"{path} has colours that PyAV cannot turn into RGB ({first.format.name}, matrix {first.colorspace}). "
            "Convert it to BT.709."
        ) from error
    return FileClip(str(path), shape, frames_from, list(_remarks(path, first, untagged_matrix)))


def read_sound(path: Path) -> tuple[torch.Tensor, int] | None:
    """(channels, samples) from time 0 on, and their rate. Like ComfyUI, it takes the last track that it can."""
    with opened_video(path) as (container, _):
        if not (tracks := [track for track in container.streams.audio if track.codec_context is not None]):
            return None
        resampler = av.AudioResampler("fltp")
        pieces = [piece for frame in container.decode(tracks[-1]) for piece in resampler.resample(frame)]
    if not pieces:
        return None
    rate = pieces[0].sample_rate
    early = max(0, int(-(pieces[0].time or 0) * rate))
    return torch.from_numpy(np.concatenate([piece.to_ndarray() for piece in pieces], axis=1)[:, early:]), rate
