"""Checks that pictures can be encoded, and fits them to the encoder as ComfyUI does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..errors import InputError
from .engine.pixel_frames import Clip
from .network.description import Description

_DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_RGB, _RGBA = 3, 4


class FittedClip:
    """A clip without what the encoder cannot take: its last frames, a border, and alpha. Missing alpha is opaque."""

    def __init__(self, clip: Clip, encoder: Description) -> None:
        frames, height, width, channels = self._given_shape = tuple(clip.shape)
        scale, family, wanted = encoder.scale, encoder.family, encoder.image_channels
        if channels != wanted and {channels, wanted} != {_RGB, _RGBA}:
            raise InputError(
                f"The pixels have {channels} channel{'s' * (channels != 1)} (frames of shape {clip.shape[1:]}), but "
                f"this {family} VAE takes {wanted}. Convert them to that many, with the channels last."
            )
        if not frames:
            raise InputError("There are no frames to encode. Give at least one picture.")
        if min(height, width) < scale:
            raise InputError(
                f"The frames are {width}x{height}, and {family} makes each latent pixel from {scale}x{scale}. "
                "Enlarge them to at least that."
            )
        self._clip, self._encoder, self.device = clip, encoder, clip.device
        period, rest = self._frame_rule = encoder.frame_rule
        # A mosaic fills up a clip that falls short.
        kept = min(frames, (frames - 1) // period * period + rest)
        self.shape = (kept, height - height % scale, width - width % scale, wanted)
        self._corner = height % scale // 2, width % scale // 2

    def __getitem__(self, frame: int) -> torch.Tensor:
        (top, left), (_, height, width, channels) = self._corner, self.shape
        picture = self._clip[frame][top : top + height, left : left + width, :channels]
        if picture.shape[2] < channels:
            return F.pad(picture, (0, 1), value=255 if picture.dtype == torch.uint8 else 1)
        return picture

    def tell_losses(self, say: Callable[[str], None]) -> None:
        (frames, height, width, channels), (kept, rows, columns, wanted) = self._given_shape, self.shape
        family = self._encoder.family
        if dropped := frames - kept:
            last = f"last {dropped} of the {frames} frames are" if dropped > 1 else f"last of the {frames} frames is"
            say("{} encodes {}n+{} frames, so the {} dropped.".format(family, *self._frame_rule, last))
        if (height, width) != (rows, columns):
            multiples = f"multiples of {self._encoder.scale}"
            say(f"{family} encodes sides that are {multiples}, so {width}x{height} is cropped to {columns}x{rows}.")
        if channels > wanted:
            say(f"This {family} VAE holds no transparency, so the alpha channel is dropped.")


class JoinedStills:
    """Clips of one frame, as one clip."""

    def __init__(self, stills: Sequence[Clip]) -> None:
        self._stills, self.shape, self.device = stills, (len(stills), *stills[0].shape[1:]), stills[0].device

    def __getitem__(self, frame: int) -> torch.Tensor:
        return self._stills[frame][0]


def clips_in(pixels: Any) -> Sequence[torch.Tensor]:
    """The items of a (B, F, H, W, C) tensor, or an InputError that says what is wrong with it."""
    if not isinstance(pixels, torch.Tensor):
        raise InputError(f"The pixels must be a torch tensor, not a {type(pixels).__name__}.")
    if pixels.ndim != 5:
        raise InputError(
            f"The pixels have shape {tuple(pixels.shape)}, but must be (batch, frames, height, width, channels). "
            "For one clip use pixels[None], and for a batch of still images pixels[:, None]."
        )
    if not len(pixels):
        raise InputError(f"There are no frames to encode: the pixels have shape {tuple(pixels.shape)}.")
    if pixels.dtype not in _DTYPES:
        raise InputError(f"The pixels hold {pixels.dtype} values, but must be floating point in 0..1, or uint8.")
    return pixels.detach().unbind()


def check_finite_pixels(clips: Sequence[Clip]) -> None:
    for item, clip in enumerate(clips):
        for frame in range(clip.shape[0]):
            if not clip[frame].isfinite().all():
                place = f"frame {frame}" + f" of batch item {item}" * (len(clips) > 1)
                raise InputError(
                    f"The pixels were already broken before encoding: {place}, counting from 0, holds NaN or "
                    "infinity. Look at the node or the code that made them."
                )
