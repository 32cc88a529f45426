"""Reads a picture or an animation, upright and as RGB or RGBA."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import InputError
from .file_clip import FileClip, Frames

# Pillow would also claim MPEG videos, which it cannot read, and hand PostScript to another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "TGA")
# The further pictures of other formats are pages, previews or depth maps.
_ANIMATED = ("PNG", "WEBP", "GIF", "AVIF")
_WHITE_OF_DEEP_GREY = {"I": 65535, "F": 1}


class NoPictureError(InputError):
    """The file may still be a video."""


def picture_suffixes() -> set[str]:
    return {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    formats = [name for name in _FORMATS if name in Image.registered_extensions().values()]
    try:
        # Given a name, Pillow maps the file, and then turns some TIFFs wrongly.
        with path.open("rb") as file, Image.open(file, formats=formats) as image:
            yield image
    except UnidentifiedImageError as error:
        raise NoPictureError(f"{path} is no picture, or a damaged one. Save it again as PNG or JPEG.") from error
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise InputError(f"{path} has more than Pillow's limit of {limit:,} pixels. Scale it down.") from error
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow reports damage with whatever its reader happened to hit.
        raise InputError(f"{path} is a cut-off or damaged picture ({error}). Copy or save it again.") from error


def is_animation(path: Path) -> bool:
    """From its header. A file that is no picture, or a damaged one, is none."""
    with contextlib.suppress(InputError), _opened(path) as image:
        return image.format in _ANIMATED and getattr(image, "n_frames", 1) > 1 + bool(image.info.get("default_image"))
    return False


def _pixels(path: Path, image: Image.Image, channels: int) -> torch.Tensor:
    upright = ImageOps.exif_transpose(image)
    if (white := _WHITE_OF_DEEP_GREY.get(upright.mode.partition(";")[0])) is None:
        return torch.from_numpy(np.array(upright.convert("RGBA" if channels == 4 else "RGB")))
    # Pillow's own conversion would clip these at 255.
    grey = torch.from_numpy(np.array(upright).astype(np.float32)) / white
    if not ((grey >= 0) & (grey <= 1)).all():
        raise InputError(f"{path} holds values outside 0..{white}. Save it with 8 or 16 bits a channel.")
    return grey[..., None].expand(-1, -1, 3)


def open_picture(path: Path) -> FileClip:
    """Every frame is read once, so that damage shows now."""
    remarks, durations, channels = [], [], 3
    with _opened(path) as image:
        stored = getattr(image, "n_frames", 1)
        # An animated PNG may begin with a stand-in for viewers that cannot play it.
        indices = range(bool(image.info.get("default_image")), stored) if image.format in _ANIMATED else range(1)
        if image.format == "TIFF" and stored > 1:
            remarks.append(f"Only the first of its {stored} pages is read.")
        for index in indices:
            image.seek(index)
            height, width, found = _pixels(path, image, 3 + image.has_transparency_data).shape
            channels = max(channels, found)
            durations.append(image.info.get("duration", 0))
    if max(durations) > 1.5 * min(durations):
        remarks.append("Some of its frames are shown longer than others, but each is read once.")

    def frames_from(start: int) -> Frames:
        with _opened(path) as image:
            for index in indices[start:]:
                image.seek(index)
                yield _pixels(path, image, channels)

    return FileClip(str(path), (len(indices), height, width, channels), frames_from, remarks)
