"""`tacit encode`."""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path

import torch

from ..atomic import check_writable
from ..errors import InputError
from ..files.clips import PICTURE_MODES, NamedClip, find_clips
from ..files.file_clip import FileClip
from ..files.hub import local_path
from ..files.latent_file import save_latent
from ..files.video_file import MATRICES
from ..log import warn
from ..vae.autoencoder import Autoencoder, load_one_direction
from ..vae.devices import DTYPES
from ..vae.encode_job import EncodeJob
from ..vae.network.direction import ENCODE
from ..vae.options import Options
from .vae_commands import (
    Output,
    add_vae_arguments,
    check_inputs_survive,
    check_names_differ,
    checked_options,
    naming,
    reporting,
)

_SUFFIX = ".latent"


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


def _checked_paths(output: Output, clips: Sequence[NamedClip]) -> list[Path]:
    names = [name for name, _ in clips]
    check_names_differ(names, [clip.label for _, clip in clips])
    paths = [output.path / f"{name}{_SUFFIX}" for name in names] if output.is_folder else output.files(names)
    check_writable(paths[0].parent, "Choose another output.")
    for path in paths:
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: a folder, a pipe or a device has that name. Choose another.")
    return paths


def _job_for(autoencoder: Autoencoder, clip: FileClip, options: Options) -> EncodeJob:
    with naming(clip.label):
        return autoencoder.encode_job([clip], options)


def _write(job: EncodeJob, clip: FileClip, path: Path) -> None:
    remarks = list(clip.remarks)
    job.tell_losses(remarks.append)
    for remark in remarks:
        warn(f"{clip.label}: {remark}")
    with contextlib.closing(clip), reporting(job, path, path.name) as progress:
        latent = job.latent(torch.device("cpu"), progress=progress)
        path.parent.mkdir(parents=True, exist_ok=True)
        save_latent(latent, path)


def run(args: argparse.Namespace) -> int:
    options, output = checked_options(args), Output(args.output, [_SUFFIX], "latents")
    vae, inputs = local_path(args.vae), [path.expanduser() for path in args.inputs]
    autoencoder = load_one_direction(ENCODE, vae, args.device, DTYPES.get(args.dtype))
    # Everything is checked before anything is encoded.
    found = [find_clips(path, args.pictures, args.untagged_matrix) for path in inputs]
    clips = [clip for each in found for clip in each.clips]
    paths = _checked_paths(output, clips)
    check_inputs_survive(paths, [vae, *inputs])
    for _, clip in clips:
        _job_for(autoencoder, clip, options)
    for each in found:
        if each.summary:
            print(each.summary, flush=True)
    for (_, clip), path in zip(clips, paths, strict=True):
        _write(_job_for(autoencoder, clip, options), clip, path)
    return 0
