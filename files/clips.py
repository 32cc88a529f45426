"""Finds the clips in a file or a folder."""

import collections
import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch.nn.functional as F

from ..errors import InputError
from .file_clip import FileClip, Frames, checking, size_text
from .picture_file import NoPictureError, is_animation, open_picture, picture_suffixes
from .video_container import VIDEO_SUFFIXES
from .video_file import open_video

PICTURE_MODES = ("auto", "clip", "stills")
_NUMBERED = re.compile(r"(?P<name>.*?)(?P<number>[0-9]+)", re.DOTALL)
_OR_STILLS = "or add `--pictures stills` to encode each by itself"


class ClipFiles(NamedTuple):
    """A clip that has not been opened, so that a batch can skip it, or go on if it is bad."""

    name: str
    """For the file that is made of it."""
    paths: Sequence[Path]
    """One file, or a picture for each frame."""
    fault: str | None = None
    """What their names alone show to be wrong."""

    def __str__(self) -> str:
        return f"{self.paths[0]} to {self.paths[-1].name}" if len(self.paths) > 1 else str(self.paths[0])

    def open(self, untagged_matrix: str | None = None) -> FileClip:
        if self.fault:
            raise InputError(self.fault)
        if len(self.paths) == 1:
            return open_clip(self.paths[0], untagged_matrix)
        frames = checking(self.paths[0].parent, self.paths, "file")
        return _joined(str(self), {path: open_clip(path) for path in frames})


class Found(NamedTuple):
    clips: list[ClipFiles]
    summary: str | None = None
    """What was made of a folder."""


def open_clip(path: Path, untagged_matrix: str | None = None) -> FileClip:
    """A picture, an animation or a video, whatever its suffix says."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
    try:
        with path.open("rb") as file:
            if not file.read(1):
                raise InputError(f"{path} is empty. Copy or export it again.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the name.") from error
    with contextlib.suppress(NoPictureError):
        return open_picture(path)
    return open_video(path, untagged_matrix)


def natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", path.name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name


def _joined(label: str, stills: dict[Path, FileClip]) -> FileClip:
    paths, clips = list(stills), list(stills.values())
    for path, clip in stills.items():
        if clip.shape[0] > 1:
            raise InputError(f"{path} is a video, and not one frame of a clip. Give it a video's suffix.")
        if clip.shape[:3] != clips[0].shape[:3]:
            raise InputError(
                f"{paths[0]} is {size_text(clips[0].shape)} and {path.name} is {size_text(clip.shape)}, so they are "
                f"not frames of one clip. Give them one size, {_OR_STILLS}."
            )
    channels = max(clip.shape[3] for clip in clips)

    def frames_from(start: int) -> Frames:
        # An optimiser strips the alpha from frames that are opaque.
        for clip in clips[start:]:
            [picture] = clip.whole()
            yield F.pad(picture, (0, channels - clip.shape[3]), value=1)

    shape = (len(clips), *clips[0].shape[1:3], channels)
    remarks = list(dict.fromkeys(remark for clip in clips for remark in clip.remarks))
    return FileClip(label, shape, frames_from, remarks)


def _numbered_frames(stills: Sequence[Path]) -> Iterator[ClipFiles]:
    """Pictures whose names differ only in a last number that counts from 0 or 1, by the rest of their name."""
    series = collections.defaultdict(list)
    for path in stills:
        if match := _NUMBERED.fullmatch(path.stem):
            series[match["name"], path.suffix.lower()].append((int(match["number"]), path))
    for (name, _), members in series.items():
        if len(members) > 1 and (first := members[0][0]) <= 1:
            gaps = (
                f"{path} looks like a frame of a clip, but number {expected} should come there. "
                f"Add `--pictures clip` to join the pictures as they are, {_OR_STILLS}."
                for expected, (number, path) in enumerate(members, first)
                if number != expected
            )
            yield ClipFiles(name.rstrip("_-. "), [path for _, path in members], next(gaps, None))


def _clips_in_folder(folder: Path, pictures: str) -> Found:
    suffixes = picture_suffixes() | VIDEO_SUFFIXES
    # macOS leaves a hidden "._a.png" beside a.png.
    entries = sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=natural_order)
    paths = [path for path in entries if path.suffix.lower() in suffixes and not path.is_dir()]
    if not paths:
        raise InputError(f"{folder} holds no video or picture. Name the files, or the folder that they lie in.")
    alone = dict.fromkeys(paths)
    left_out = [path.name for path in entries if path not in alone]
    stills = [path for path in paths if path.suffix.lower() not in VIDEO_SUFFIXES and path.is_file()]
    stills = [path for path in stills if not is_animation(path)]
    if pictures == "auto":
        series = list(_numbered_frames(stills))
    else:
        series = [ClipFiles("", stills)] if pictures == "clip" and len(stills) > 1 else []

    clips, told = [], []
    for name, frames, fault in series:
        clips.append(ClipFiles(name or folder.resolve().name, frames, fault))
        for path in frames:
            del alone[path]
        told.append(f"{frames[0].name} to {frames[-1].name} are one clip of {len(frames)} frames.")
    clips += [ClipFiles(path.stem, [path]) for path in alone]
    if alone:
        told.append(f"{len(alone)} files get a latent each." if len(alone) > 1 else "1 file gets its own latent.")
    if pictures == "auto" and len(stills) > 1:
        other = "stills` would encode each picture by itself" if series else "clip` would make one clip of the pictures"
        told.append(f"`--pictures {other}.")
    if left_out:
        told.append(f"Left out: {', '.join(left_out[:3])}{f' and {len(left_out) - 3} more' * (len(left_out) > 3)}.")
    return Found(clips, f"{folder}: {' '.join(told)}")


def find_clips(path: Path, pictures: str = "auto") -> Found:
    """`pictures` says whether a folder's stills are one clip, or each its own. "auto" goes by their names."""
    if path.is_dir():
        return _clips_in_folder(path, pictures)
    return Found([ClipFiles(path.stem, [path])])
