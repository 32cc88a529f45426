"""`tacit encode`."""

import argparse
import contextlib
import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..files import musubi_cache
from ..files.clips import PICTURE_MODES, ClipFiles, find_clips
from ..files.file_clip import FileClip
from ..files.latent_file import save_latent
from ..files.video_container import VIDEO_SUFFIXES
from ..files.video_file import MATRICES
from ..log import warn
from ..vae.encode_job import EncodeJob
from ..vae.engine.memory import CPU
from ..vae.families import wan21
from ..vae.network.direction import ENCODE
from .batch.command import add_batch_arguments, run_batch
from .batch.items import Item, Worker, Written, is_finished
from .vae_commands import (
    MUSUBI,
    Output,
    add_vae_arguments,
    check_inputs_survive,
    check_names_differ,
    checked_options,
    input_paths,
    naming,
    open_vae,
    progress_bar,
    seen_by_workers,
)

_SUFFIX = ".latent"
# A batch holds two clips of up to this size in RAM. It is 81 frames of 1280x720 and a little more.
_HELD_BYTES = 256 * 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help="a video, a picture, or a folder of them")
    add_vae_arguments(parser, f"a {_SUFFIX} file or a folder; several clips give OUT-<clip name> each")
    parser.add_argument(
        "--pictures", choices=PICTURE_MODES, default="auto",
        help="whether a folder's pictures are one clip or a latent each; auto joins those numbered from 0 or 1",
    )  # fmt: skip
    parser.add_argument(
        "--untagged-matrix", choices=MATRICES,
        help="the colour matrix of a video that names none; default: bt601, as in ComfyUI",
    )  # fmt: skip
    add_batch_arguments(parser)


def _cache_items(output: Output, clips: list[ClipFiles]) -> list[Item]:
    """Their names hold their sizes, which only opening a clip shows."""
    if not output.is_folder:
        raise InputError("musubi-tuner finds its cache by the files' names. Give its cache_directory as the output.")
    cached = {name: str(path) for name, path in musubi_cache.cached_clips(output.path).items() if is_finished(path)}
    return [Item(clip, None, output.path, cached.get(clip.name)) for clip in clips]


def _items(args: argparse.Namespace) -> list[Item]:
    checked_options(args)
    output = Output(args.output, [_SUFFIX], "latents")
    output.path = seen_by_workers(output.path, args)
    inputs = input_paths(args.inputs, args)
    found = [find_clips(path, args.pictures) for path in inputs]
    clips = [clip for each in found for clip in each.clips]
    names = [clip.name for clip in clips]
    check_names_differ(names, clips)
    for each in found:
        if each.summary:
            print(each.summary, flush=True)
    if args.latent_format == MUSUBI:
        return _cache_items(output, clips)
    paths = (
        [output.path / f"{name}{_SUFFIX}" for name in names]
        if output.is_folder
        else output.files(names, len(names) > 1)
    )
    check_inputs_survive(paths, [Path(args.vae).expanduser(), *inputs])
    return [
        Item(clip, path, path.parent, str(path) if is_finished(path) else None)
        for clip, path in zip(clips, paths, strict=True)
    ]


class _Read(NamedTuple):
    clip: FileClip
    is_in_memory: bool


class _Encoding(Worker):
    def __init__(self, args: argparse.Namespace) -> None:
        self._options, self._autoencoder = checked_options(args), open_vae(ENCODE, args)
        self._matrix, self._writes_cache = args.untagged_matrix, args.latent_format == MUSUBI
        self._checked: dict[str, FileClip] = {}
        if self._writes_cache and (family := self._autoencoder.description.family) != wan21.FAMILY:
            raise InputError(f"Tacit writes musubi-tuner's cache only with the Wan 2.1 VAE, not with {family}'s.")

    def _picture_size(self, job: EncodeJob) -> tuple[int, int]:
        scale = self._autoencoder.description.scale
        return job.shape[3] * scale, job.shape[2] * scale

    def _job(self, item: Item, clip: FileClip) -> EncodeJob:
        with naming(clip.label):
            job = self._autoencoder.encode_job([clip], self._options)
            if self._writes_cache and any(side % musubi_cache.SIDE_STEP for side in self._picture_size(job)):
                raise InputError(
                    f"It is {clip.shape[2]}x{clip.shape[1]}, and musubi-tuner trains on sides that are multiples of "
                    f"{musubi_cache.SIDE_STEP}. Scale it to the data set's resolution."
                )
        if (path := item.destination) and path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: a folder, a pipe or a device has that name. Choose another.")
        return job

    def check(self, item: Item) -> None:
        # Opening reads it through, which once is enough.
        clip = self._checked[item.source.name] = item.source.open(self._matrix)
        self._job(item, clip)

    def read(self, item: Item, in_batch: bool) -> _Read:
        clip = self._checked.pop(item.source.name, None) or item.source.open(self._matrix)
        with contextlib.closing(clip):
            if not in_batch or math.prod(clip.shape) * (first := clip[0]).element_size() > _HELD_BYTES:
                return _Read(clip, False)
            frames = [first, *(clip[index] for index in range(1, clip.shape[0]))]
        return _Read(dataclasses.replace(clip, frames_from=lambda start: (frame for frame in frames[start:])), True)

    def may_read_beside(self, content: _Read) -> bool:
        # Checking a video turns on FFmpeg's log for the whole process, and that can deadlock another's decoder.
        return content.is_in_memory

    def write(self, item: Item, content: _Read) -> Written:
        clip, files = content.clip, item.source
        job, remarks = self._job(item, clip), list(clip.remarks)
        job.tell_losses(remarks.append)
        for remark in remarks:
            warn(f"{clip.label}: {remark}")
        with contextlib.closing(clip), progress_bar(job, files.name) as progress:
            latent = job.latent(CPU, progress=progress)
        item.folder.mkdir(parents=True, exist_ok=True)
        if not self._writes_cache:
            save_latent(latent, item.destination)
            return Written(str(item.destination), str(job))
        frames = job.frame_count if clip.shape[0] > 1 or files.paths[0].suffix.lower() in VIDEO_SUFFIXES else None
        cached = latent[0].to(self._autoencoder.dtype)
        path = musubi_cache.save_cache(cached, item.folder, files.name, *self._picture_size(job), frames)
        if item.existing not in (None, str(path)):
            warn(f"{item.existing} is an earlier cache of {files}. Delete it, or musubi-tuner trains on both.")
        return Written(str(path), str(job))


def run(args: argparse.Namespace) -> int:
    return run_batch(args, _items, _Encoding)
