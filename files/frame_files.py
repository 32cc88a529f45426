"""Writes frames as they arrive: to a video, one tensor, or a folder of PNGs. A failed run changes nothing."""

import contextlib
import functools
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import torch

from ..atomic import check_writable, remove_abandoned, replacing, scratch_in
from ..errors import InputError, TacitError
from ..log import warn
from .soundtrack import SoundEncoder, Soundtrack

Chunks = Iterable[torch.Tensor]
"""(f, H, W, C) fp32 in 0..1 on the CPU."""

MIN_FPS, MAX_FPS = Fraction(1, 100), 1000

_BT709, _LIMITED_RANGE = 1, 1  # FFmpeg's numbers for the colour tags
_MAX_SIDES = {".mp4": 16384, ".webp": 16383}


@dataclass(frozen=True)
class _VideoFormat:
    container: str
    codec: str
    options: dict[str, str]
    pixel_format: str = "yuv420p"
    alpha_pixel_format: str | None = None
    container_options: dict[str, str] = field(default_factory=dict)
    sound_codec: str | None = None


_VIDEO_FORMATS = {
    ".mp4": _VideoFormat(
        "mp4", "libx264", {"crf": "16"}, container_options={"movflags": "+faststart"}, sound_codec="aac"
    ),
    ".webm": _VideoFormat(
        "webm", "libvpx-vp9", {"crf": "20", "b": "0", "row-mt": "1"}, "yuv420p", "yuva420p", sound_codec="libopus"
    ),
    ".webp": _VideoFormat("webp", "libwebp_anim", {"quality": "90"}, "bgra", "bgra", {"loop": "0"}),
}
_TENSOR_SUFFIX = ".safetensors"
FILE_SUFFIXES = (*_VIDEO_FORMATS, _TENSOR_SUFFIX)


@dataclass(frozen=True)
class Destination:
    """A file; or with `png_stem`, a folder for `<png_stem>_00000.png` onwards."""

    path: Path
    png_stem: str | None = None

    def __str__(self) -> str:
        return str(self.path if self.png_stem is None else self.path / f"{self.png_stem}_*.png")

    @property
    def _suffix(self) -> str:
        return self.path.suffix.lower() if self.png_stem is None else ".png"

    def check(self, shape: tuple[int, ...]) -> None:
        """Refuse now what could not be written after the decode. `shape` is (B, F, H, W, C)."""
        *_, height, width, channels = shape
        if self._suffix != _TENSOR_SUFFIX and channels not in (1, 3, 4):
            raise InputError(f"This VAE gives {channels} channels, which no picture holds. Write a .safetensors file.")
        if max(height, width) > (limit := _MAX_SIDES.get(self._suffix, math.inf)):
            raise InputError(f"{self._suffix} holds at most {limit} pixels a side, not {width}x{height}. Write PNGs.")
        if self._suffix == ".mp4" and (height % 2 or width % 2):
            raise InputError(f"MP4 holds only even sizes, not {width}x{height}. Write WebM.")
        if self.png_stem is None and self.path.exists() and not self.path.is_file():
            other = "a folder" if self.path.is_dir() else "a pipe or a device"
            raise InputError(f"Cannot write {self.path}: {other} has that name. Choose another.")
        check_writable(self.path.parent if self.png_stem is None else self.path, "Choose another output.")

    def write(self, chunks: Chunks, shape: tuple[int, ...], fps: Fraction, sound: Soundtrack | None = None) -> None:
        """Only MP4 and WebM hold `sound`."""
        if self.png_stem is not None:
            _write_pngs(self.path, self.png_stem, chunks)
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as scratch:
            if self._suffix == _TENSOR_SUFFIX:
                _write_tensor(scratch, chunks, shape)
            else:
                _write_video(scratch, _VIDEO_FORMATS[self._suffix], chunks, shape, fps, sound)


def _byte_frames(chunks: Chunks) -> Iterator[torch.Tensor]:
    """(H, W, 3 or 4) uint8."""
    for chunk in chunks:
        frames = (chunk * 255).round_().byte()
        yield from frames.repeat(1, 1, 1, 3) if frames.shape[-1] == 1 else frames


def _write_tensor(path: Path, chunks: Chunks, shape: tuple[int, ...]) -> None:
    # The safetensors library wants the whole tensor in memory; the format itself can be streamed.
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, math.prod(shape) * 4]}
    header = json.dumps({"frames": entry}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for chunk in chunks:
            file.write(chunk.contiguous().numpy().astype("<f4", copy=False).data)


def _write_video(
    path: Path, video: _VideoFormat, chunks: Chunks, shape: tuple[int, ...], fps: Fraction, sound: Soundtrack | None
) -> None:
    import av

    *_, height, width, channels = shape
    has_alpha = channels == 4
    if has_alpha and not video.alpha_pixel_format:
        warn("MP4 holds no transparency, so the alpha channel is left out. WebM, WebP and PNG keep it.")
    pixel_format = (video.alpha_pixel_format if has_alpha else None) or video.pixel_format

    with av.open(str(path), "w", format=video.container, container_options=video.container_options) as container:
        stream = container.add_stream(video.codec, rate=fps, options=video.options)
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, pixel_format
        convert = functools.partial(av.VideoFrame.reformat, format=pixel_format)
        if pixel_format.startswith("yuv"):
            # Untagged video makes each player guess the colour matrix from the resolution.
            convert = functools.partial(convert, dst_colorspace="ITU709")
            codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
            codec.color_range = _LIMITED_RANGE
        encoder = SoundEncoder(container, video.sound_codec, sound) if sound and video.sound_codec else None
        for count, frame in enumerate(_byte_frames(chunks), start=1):
            picture = av.VideoFrame.from_ndarray(frame.numpy(), format="rgba" if has_alpha else "rgb24")
            container.mux(stream.encode(convert(picture)))
            if encoder:
                container.mux(encoder.packets_until(count / fps))
        container.mux(stream.encode())
        if encoder:
            container.mux(encoder.last_packets())


def _move_all_or_none(new: Path, folder: Path) -> set[str]:
    """Moves the files in `new` to `folder`, and returns their names."""
    names, earlier = sorted(os.listdir(new)), folder / f".earlier-{uuid.uuid4().hex}"
    earlier.mkdir()
    try:
        for name in names:
            if (folder / name).is_file():
                with contextlib.suppress(OSError):
                    shutil.copymode(folder / name, new / name)
                (folder / name).replace(earlier / name)
            (new / name).replace(folder / name)
    except BaseException:
        try:
            for name in names:
                if os.path.lexists(earlier / name):
                    (earlier / name).replace(folder / name)
                elif not (new / name).exists():
                    (folder / name).unlink()
        except OSError as error:
            raise TacitError(
                f"Cannot restore the earlier clip ({error}). Move its frames back from {earlier}."
            ) from error
        earlier.rmdir()
        raise
    shutil.rmtree(earlier, ignore_errors=True)
    return set(names)


def _write_pngs(folder: Path, stem: str, chunks: Chunks) -> None:
    from PIL import Image

    remove_abandoned(folder)
    # Not tempfile's: on Windows, files that leave such a folder stay closed to other users.
    scratch = scratch_in(folder)
    scratch.mkdir(parents=True)
    try:
        for index, frame in enumerate(_byte_frames(chunks)):
            Image.fromarray(frame.numpy()).save(scratch / f"{stem}_{index:05}.png", compress_level=4)
        written = _move_all_or_none(scratch, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    # The end of an earlier, longer clip of this name would otherwise pass for part of this one.
    numbered = re.compile(re.escape(stem) + r"_\d{5,}\.png")
    if leftovers := [
        path.name for path in folder.iterdir() if numbered.fullmatch(path.name) and path.name not in written
    ]:
        warn(f"{folder} also holds {len(leftovers)} frames of an earlier clip, from {min(leftovers)} on.")
