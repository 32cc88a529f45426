"""Stand-ins for the ComfyUI nodes that read pictures and videos."""

from pathlib import Path
from typing import Any

import torch

from ..files.clips import open_clip
from ..files.file_clip import FileClip
from ..files.video_container import opened_video
from ..files.video_file import open_video, read_sound
from ..log import warn
from .stock_node import StockNode

_SIZE_OF_NO_MASK = (64, 64)


def _frames_of(clip: FileClip) -> torch.Tensor:
    for remark in clip.remarks:
        warn(f"{clip.label}: {remark}")
    return clip.whole()


class _MediaLoader(StockNode):
    def find(self, name: str) -> Path:
        return self._folders.input_file(name)


class LoadImage(_MediaLoader):
    RETURN_TYPES = ("IMAGE", "MASK")
    FILE_INPUT = "image"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"image": ([], {"image_upload": True})}}

    def run(self, image: str) -> tuple[torch.Tensor, torch.Tensor]:
        frames = _frames_of(open_clip(self.find(image)))
        mask = 1 - frames[..., 3] if frames.shape[3] == 4 else torch.zeros(len(frames), *_SIZE_OF_NO_MASK)
        return frames[..., :3], mask


class LoadVideo(_MediaLoader):
    RETURN_TYPES = ("VIDEO",)
    FILE_INPUT = "file"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"file": ([], {"video_upload": True})}}

    def run(self, file: str) -> tuple[Path]:
        return (self.find(file),)


class GetVideoComponents(StockNode):
    RETURN_TYPES = ("IMAGE", "AUDIO", "FLOAT", "INT")
    RETURN_NAMES = ("images", "audio", "fps", "bit_depth")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"video": ("VIDEO",)}}

    def run(self, video: Path) -> tuple[torch.Tensor, dict[str, Any] | None, float, int]:
        frames, sound = _frames_of(open_video(video)), read_sound(video)
        audio = None if sound is None else {"waveform": sound[0][None], "sample_rate": sound[1]}
        with opened_video(video) as (_, stream):
            fps, bits = float(stream.average_rate or 1), max(part.bits for part in stream.format.components)
        return frames[..., :3], audio, fps, bits
