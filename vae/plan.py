"""How many frames each stage takes at once, and the memory that this needs. Pure arithmetic."""

import math
from dataclasses import dataclass, replace

import torch

from ..kernels.conv import MAX_FRAMES, Route
from ..kernels.frames import RUN, bytes_of, ceil_div, round_up
from .delivery import CHUNKS_AHEAD
from .steps import LATENT, Description

# Small frames go several at a time, until a launch fills a large card. Large ones go singly, to save memory.
_ELEMENTS_THAT_FILL_A_CARD = 18_000_000
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class Plan:
    clip_lengths: tuple[int, ...]
    """Frames that enter each stage over the whole clip."""
    chunk_lengths: tuple[int, ...]
    """The most frames that enter each stage at once."""
    output_shape: tuple[int, int, int, int]
    """(F, H, W, C) of one batch item."""
    working_bytes: int
    """Peak of live tensors on the device, without the weights or the collected result."""


def even_chunk(frames: int, limit: int) -> int:
    """The length of the next chunk, such that none exceeds `limit` and the last is no runt."""
    return ceil_div(frames, ceil_div(frames, limit))


def plan_decode(
    description: Description, latent_size: tuple[int, int, int], route: Route, max_frames: int = MAX_FRAMES
) -> Plan:
    """Plan for one batch item whose latent is (T, h, w), with at most `max_frames` in a launch."""
    clip_length, height, width = latent_size
    channels = description.latent_channels

    def frame_bytes(dtype: torch.dtype = route.dtype) -> int:
        return height * width * round_up(channels, RUN) * bytes_of(dtype)

    value_bytes = {LATENT: frame_bytes()}
    value_channels = {LATENT: channels}
    clip_lengths, chunk_lengths = [], []
    arriving = min(clip_length, max_frames)
    history_bytes = waiting_bytes = busiest_bytes = 0

    for stage in description.stages:
        step, layer = stage.step, stage.layer
        if layer:
            # Taps before the clip's start are skipped, so a still image needs less.
            scratch = route.scratch_bytes(replace(layer, time_taps=min(layer.time_taps, clip_length)), height, width)
            height, width, channels = layer.output_shape(height, width)
            # A layer that widens or narrows the frames should not set the chunk for those after it.
            elements = height * width * min(layer.in_channels, channels)
        else:
            channels = value_channels[step.source] // 3
            scratch, elements = frame_bytes(torch.float32), height * width * channels
        chunk = min(arriving, max_frames, ceil_div(_ELEMENTS_THAT_FILL_A_CARD, elements))
        clip_lengths.append(clip_length)
        chunk_lengths.append(chunk)

        incoming = sum(value_bytes.values())
        history_bytes += min(stage.reach_in_time, clip_length - 1) * value_bytes[step.source]
        waiting_bytes += (arriving - chunk) * incoming

        targets = [step.target] * stage.keeps_target + ([stage.norm.target] if stage.norm else [])
        size = height * width * channels * _FLOAT_BYTES if layer and layer.float_output else frame_bytes()
        value_bytes = {name: value_bytes[name] for name in stage.carried} | dict.fromkeys(targets, size)
        value_channels |= dict.fromkeys(targets, channels)
        clip_length = stage.frames_after(clip_length)
        arriving = min(clip_length, chunk * (layer.frame_split if layer else 1))
        busiest_bytes = max(busiest_bytes, waiting_bytes + chunk * incoming + arriving * len(targets) * size + scratch)

    frames_in_delivery = min(clip_length, (CHUNKS_AHEAD + 2) * arriving)
    delivery_bytes = math.prod((frames_in_delivery, height, width, channels, _FLOAT_BYTES))
    return Plan(
        tuple(clip_lengths),
        tuple(chunk_lengths),
        (clip_length, height, width, channels),
        history_bytes + busiest_bytes + delivery_bytes,
    )
