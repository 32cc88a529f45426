"""The texts that ComfyUI's save nodes put inside pictures, videos, sounds and latents."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
from PIL import Image

from ...errors import InputError
from ...files.tensor_header import limit_passed_by
from ..limits import MAX_BYTES, too_large

# By their first bytes. Left to guess, FFmpeg would also open a playlist, and fetch what that lists.
_CONTAINERS = {
    rb"\0...ftyp": "mp4",
    rb"\x1a\x45\xdf\xa3": "matroska",
    b"fLaC": "flac",
    b"OggS": "ogg",
    rb"ID3[\2-\4]": "mp3",
}
_PICTURES = {rb"\x89PNG": "PNG", rb"RIFF....WEBP": "WebP"}
_HEADER_START = 8


def _kind_of(content: bytes, kinds: Mapping[bytes, str]) -> str | None:
    return next((kind for start, kind in kinds.items() if re.match(start, content, re.DOTALL)), None)


def _picture_texts(path: Path, kind: str) -> Mapping[Any, Any]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path, formats=[kind.upper()]) as image:
                if kind == "WebP":  # Each text is an EXIF field, as `name:text`. Pillow reads those as Latin-1.
                    fields = (field.encode("latin-1") for field in image.getexif().values() if isinstance(field, str))
                    return dict(field.decode(errors="replace").partition(":")[::2] for field in fields)
                # Text after the pixels costs decoding them, and ComfyUI writes its own before.
                return image.info if {"prompt", "workflow"} & image.info.keys() else getattr(image, "text", {})
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"it is a damaged or oversized {kind} ({error}). Save or download it again.") from error


def _container_texts(path: Path, kind: str) -> Mapping[str, str]:
    import av

    from ...files.video_container import open_container

    try:
        with open_container(path, format=kind) as container:
            # Ogg has its tags in the stream.
            return {key: text for owner in (*container.streams, container) for key, text in owner.metadata.items()}
    except av.FFmpegError as error:
        raise InputError(f"it is a cut-off or damaged {kind} file ({error}). Copy it again.") from error


def _safetensors_texts(path: Path, content: bytes) -> Mapping[str, str]:
    # The header is JSON too, and the library builds all of it.
    end = _HEADER_START + int.from_bytes(content[:_HEADER_START], "little")
    if MAX_BYTES < end <= path.stat().st_size:
        raise InputError(too_large(MAX_BYTES))
    if limit := limit_passed_by(content[_HEADER_START:end]):
        raise InputError(f"its header has more than the limit of {limit}. Check that it is a workflow.")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise InputError(f"it is a cut-off or damaged safetensors file ({error}). Copy it again.") from error


def is_safetensors(content: bytes) -> bool:
    return content[4:9] == b"\0\0\0\0{"


def embedded_texts(path: Path, content: bytes) -> dict[str, Any] | None:
    """By their names in lower case. None for any other kind of file. `content` is the file's start."""
    if kind := _kind_of(content, _PICTURES):
        texts = _picture_texts(path, kind)
    elif kind := _kind_of(content, _CONTAINERS):
        texts = _container_texts(path, kind)
    elif is_safetensors(content):
        texts = _safetensors_texts(path, content)
    else:
        return None
    return {str(name).lower(): text for name, text in texts.items()}
