"""Opens a video file, and tells whether all of it is there."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from ..environment import major
from ..errors import InputError

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".mxf", ".y4m"),
}
# Left to itself, FFmpeg would also open playlists and fetch what they list. Sound is here for a better refusal.
_DEMUXERS = "mov,matroska,avi,asf,flv,ogg,mpeg,mpegts,mxf,yuv4mpegpipe,wav,mp3,flac"
# FFmpeg would give one tile of such a picture.
_PICTURE_BRANDS = ("heic", "heix", "mif1", "avif")
_AVI_INDEX_ENTRY_BYTES = 8


def open_container(path: Path, **keywords: Any) -> InputContainer:
    # Old programs wrote tags in their code page. PyAV 19 passes over such bytes by itself, and has lost the option.
    if major(av.__version__) < 19:
        keywords["metadata_errors"] = "replace"
    # Only a relative name can pass for a protocol.
    return av.open(str(path.absolute()), "r", **keywords)


def damaged(path: Path, sign: str) -> InputError:
    return InputError(f"{path} is a cut-off or damaged video ({sign}). Copy or export it again.")


@contextlib.contextmanager
def opened_video(path: Path, **options: str) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """FFmpeg's errors inside the block count as damage."""
    options["format_whitelist"] = _DEMUXERS
    try:
        container = open_container(path, container_options=options)
    except av.FFmpegError as error:
        raise InputError(
            f"{path} is cut off or damaged, or is no video or picture of a known kind. "
            "Copy it again, or convert it to MP4 or PNG."
        ) from error
    with container:
        if container.metadata.get("major_brand") in _PICTURE_BRANDS:
            raise InputError(f"{path} is a HEIC or AVIF picture that Pillow cannot read. Convert it to PNG or JPEG.")
        videos = [video for video in container.streams.video if not video.disposition & video.disposition.attached_pic]
        if not (container.streams.video or container.streams.audio):
            raise damaged(path, "it holds neither frames nor sound")
        if not videos:
            raise InputError(f"{path} has no video stream. Give a video or a picture.")
        if videos[0].codec_context is None:
            raise InputError(f"{path} has a video codec that PyAV cannot read. Convert it to H.264.")
        try:
            yield container, videos[0]
        except av.FFmpegError as error:
            raise damaged(path, str(error.strerror)) from error


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[tuple[int, str, str]]]:
    level, skips = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as errors:
            yield errors
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips)


def check_whole(path: Path) -> None:
    """FFmpeg ends a cut-off file as it ends a whole one, and each kind of file shows it in another way."""
    with opened_video(path) as (container, _):
        kind = container.format.name
    # A trimmed MP4 counts the frames that its edit list hides, so they are counted here too.
    options = {"ignore_editlist": "1"} if kind.startswith("mov") else {}
    with _logged_errors() as errors, opened_video(path, **options) as (container, video):
        packets = end = ticks = 0
        for packet in container.demux():
            if packet.is_corrupt:
                raise damaged(path, f"it breaks after {packets} frames")
            packets += packet.stream.index == video.index and (packet.size > 0 or packet.dts is not None)
            if packet.stream.index == video.index and packet.size:
                end, ticks = (packet.pos or 0) + packet.size, (packet.dts or 0) + 1
        rest = path.stat().st_size - end
        if kind.startswith("mov") and packets < video.frames:
            raise damaged(path, f"it holds {packets} of its {video.frames} frames")
        # An AVI's frames may be empty, to repeat the one before. A whole file has an index after them.
        if kind == "avi" and ticks < video.frames and rest < _AVI_INDEX_ENTRY_BYTES * video.frames:
            raise damaged(path, f"it holds {packets} of its {video.frames} frames")
        if kind == "yuv4mpegpipe" and packets and rest > 0:
            raise damaged(path, f"it breaks after {packets} frames")
        if kind.startswith("matroska") and any(source == kind for _, source, _ in errors):
            raise damaged(path, f"only {packets} frames can be found")
