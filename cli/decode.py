"""`tacit decode`."""

import argparse
import contextlib
from fractions import Fraction
from pathlib import Path

from ..errors import InputError
from ..files import musubi_cache
from ..files.clips import natural_order
from ..files.frame_files import FILE_SUFFIXES, MAX_FPS, MIN_FPS, Destination
from ..files.latent_file import SavedLatent, read_latent
from ..files.writing.formats import BIT_DEPTHS, CODEC_NAMES, VideoSettings
from ..vae.engine.memory import CPU
from ..vae.job import Job
from ..vae.latent import check_shape
from ..vae.network.direction import DECODE
from ..vae.streaming import frames_device
from .batch.command import add_batch_arguments, run_batch
from .batch.items import Item, Worker, Written, is_finished
from .vae_commands import (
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

_LATENT_SUFFIXES = (".latent", ".safetensors", ".pt", ".pth")
_PNG = "png"


def _frame_rate(text: str) -> Fraction:
    try:
        # Fraction would work a huge exponent out digit by digit.
        fps = Fraction(text if "/" in text else float(text)).limit_denominator(1001)
    except (ValueError, ArithmeticError):
        fps = Fraction(0)
    if not MIN_FPS <= fps <= MAX_FPS:
        raise argparse.ArgumentTypeError(f"{text!r} is no frame rate from 0.01 to 1000, such as 16 or 30000/1001")
    return fps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "latents", nargs="+", type=Path, metavar="LATENT",
        help="a .latent, a single-tensor file, musubi-tuner's cache, or a folder of them",
    )  # fmt: skip
    add_vae_arguments(
        parser, f"a file ({', '.join(FILE_SUFFIXES)}) or a folder; for several latents, a file gives OUT-<latent name>"
    )
    parser.add_argument("--fps", type=_frame_rate, metavar="N", help="default: 16 with the Wan 2.1 VAE, else 24")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for the noise that LTX adds; default: 0")
    parser.add_argument(
        "--format", choices=[_PNG, *(suffix[1:] for suffix in FILE_SUFFIXES)],
        help="what an output folder gets for each latent; default: png",
    )  # fmt: skip
    parser.add_argument(
        "--codec", choices=CODEC_NAMES, default="auto", help="default: h264 in mp4, vp9 in webm and prores in mov"
    )
    parser.add_argument("--crf", type=int, metavar="N", help="a video's quality; lower is better; default: 16 for h264")
    parser.add_argument("--bit-depth", type=int, choices=BIT_DEPTHS, default=8, help="of a video; default: 8")
    parser.add_argument(
        "--disable-metadata", action="store_true", help="do not copy the graph that a .latent holds into its video"
    )
    add_batch_arguments(parser)


def _latents_in(folder: Path, vae: Path) -> list[Path]:
    def is_latent(path: Path) -> bool:
        is_other = path.name.startswith(".") or path.is_dir() or musubi_cache.holds_text(path)
        is_vae = path.name == vae.name and path.resolve() == vae.resolve()
        return path.suffix.lower() in _LATENT_SUFFIXES and not is_other and not is_vae

    if paths := sorted(filter(is_latent, folder.iterdir()), key=natural_order):
        return paths
    raise InputError(f"{folder} holds no latent ({', '.join(_LATENT_SUFFIXES)}). Name the folder that they lie in.")


def _destinations(args: argparse.Namespace, names: list[str], is_batch: bool) -> list[Destination]:
    output = Output(args.output, FILE_SUFFIXES, "PNGs")
    output.path, video = seen_by_workers(output.path, args), VideoSettings(args.codec, args.crf, args.bit_depth)
    if not output.is_folder:
        if args.format and output.path.suffix.lower() != f".{args.format}":
            raise InputError(f"{output.path} is no {args.format} file. Leave out --format, or name a folder.")
        return [Destination(path, video=video) for path in output.files(names, is_batch)]
    if args.format in (None, _PNG):
        return [Destination(output.path, name, video) for name in names]
    return [Destination(output.path / f"{name}.{args.format}", video=video) for name in names]


def _items(args: argparse.Namespace) -> list[Item]:
    checked_options(args, args.seed)
    vae, given = Path(args.vae).expanduser(), input_paths(args.latents, args)
    folders = [path.resolve() for path in given if path.is_dir()]
    latents = [latent for path in given for latent in (_latents_in(path, vae) if path.is_dir() else [path])]
    names = [latent.stem for latent in latents]
    check_names_differ(names, latents)
    # A folder may fill up between two runs, and its first latent must keep its output's name.
    destinations = _destinations(args, names, is_batch=len(latents) > 1 or bool(folders))
    destinations[0].check_settings()
    folder = destinations[0].last_file.parent
    if destinations[0].holds_floats and folder.resolve() in folders:
        raise InputError(f"In {folder}, a later run would take these outputs for latents. Choose another folder.")
    check_inputs_survive([destination.path for destination in destinations], [vae, *latents])
    return [
        Item(latent, destination, folder, str(destination) if is_finished(destination.last_file) else None)
        for latent, destination in zip(latents, destinations, strict=True)
    ]


class _Decoding(Worker):
    def __init__(self, args: argparse.Namespace) -> None:
        self._options, self._autoencoder = checked_options(args, args.seed), open_vae(DECODE, args)
        self._fps = args.fps or Fraction(self._autoencoder.description.frame_rate)
        self._keeps_graph = not args.disable_metadata

    def _job(self, item: Item, latent: SavedLatent) -> Job:
        options = self._options._replace(latent_format="diffusers") if latent.is_normalised else self._options
        with naming(item.source):
            job = self._autoencoder.job(latent.values, options)
        item.destination.check(job.shape)
        return job

    def check(self, item: Item) -> None:
        self._job(item, self.read(item, in_batch=False))

    def read(self, item: Item, in_batch: bool) -> SavedLatent:
        description = self._autoencoder.description
        return read_latent(item.source, naming(item.source)(lambda shape: check_shape(shape, description)))

    def write(self, item: Item, content: SavedLatent) -> Written:
        job, destination = self._job(item, content), item.destination
        device = CPU if destination.holds_floats else frames_device(job)
        with (
            progress_bar(job, destination.png_stem or destination.path.name) as progress,
            contextlib.closing(job.stream(device, progress)) as chunks,
        ):
            destination.write(chunks, job.shape, self._fps, tags=content.graph_tags if self._keeps_graph else {})
        return Written(str(destination), str(job))


def run(args: argparse.Namespace) -> int:
    return run_batch(args, _items, _Decoding)
