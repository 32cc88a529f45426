"""`tacit decode`."""

import argparse
import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ..errors import InputError
from ..files.frame_files import FILE_SUFFIXES, MAX_FPS, MIN_FPS, Destination
from ..files.hub import local_path
from ..files.latent_file import load_latent
from ..kernels.algorithms import ALGORITHMS
from ..kernels.routes import ROUTE_NAMES
from ..vae.autoencoder import Autoencoder, load_one_direction
from ..vae.budget import parse_size
from ..vae.devices import DTYPES
from ..vae.families.recognition import SUPPORTED
from ..vae.job import Job
from ..vae.latent import check_shape
from ..vae.network.direction import DECODE
from ..vae.options import Options


def _frame_rate(text: str) -> Fraction:
    try:
        # Fraction would work a huge exponent out digit by digit.
        fps = Fraction(text if "/" in text else float(text)).limit_denominator(1001)
    except (ValueError, ArithmeticError):
        fps = Fraction(0)
    if not MIN_FPS <= fps <= MAX_FPS:
        raise argparse.ArgumentTypeError(f"{text!r} is no frame rate from 0.01 to 1000, such as 16 or 30000/1001")
    return fps


def budget_argument(text: str) -> int:
    try:
        return parse_size(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("latents", nargs="+", type=Path, metavar="LATENT", help="a .latent or single-tensor file")
    parser.add_argument(
        "--vae", required=True, metavar="FILE",
        help=f"a file, or hf://OWNER/REPOSITORY/FILE on Hugging Face; the VAEs are {SUPPORTED}",
    )  # fmt: skip
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT",
        help=f"a file ({', '.join(FILE_SUFFIXES)}) or a folder for PNGs; several latents give OUT-<latent name> each",
    )  # fmt: skip
    parser.add_argument("--fps", type=_frame_rate, metavar="N", help="default: 16 with the Wan 2.1 VAE, else 24")
    parser.add_argument(
        "--vram-budget", type=budget_argument, metavar="SIZE",
        help="the most device memory to use, weights included, such as 2GiB or 750MiB; default: what is free",
    )  # fmt: skip
    parser.add_argument("--route", choices=ROUTE_NAMES, default="auto", help="default: the fastest that works")
    parser.add_argument(
        "--algorithm", choices=ALGORITHMS, default="auto",
        help="auto, the default, suits the card; direct sums in fp32; winograd beats direct on wide VAEs",
    )  # fmt: skip
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for the noise that LTX adds; default: 0")
    parser.add_argument("--device", help="such as cuda:1 or cpu; default: the GPU if there is one")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bf16 on a GPU, fp32 on the CPU")


def _destinations(output: str, latents: Sequence[Path]) -> list[Destination]:
    path = Path(output).expanduser()
    if not output or path.name.lower() in FILE_SUFFIXES:
        raise InputError("The output has no name. Give a file such as clip.mp4, or a folder.")
    if output.endswith(("/", os.sep)) or path.is_dir() or not path.suffix:
        return [Destination(path, latent.stem) for latent in latents]
    if path.suffix.lower() not in FILE_SUFFIXES:
        raise InputError(
            f"Cannot write {path.suffix} files. End the output in {', '.join(FILE_SUFFIXES)}, "
            f"or in {os.sep} for a folder of PNGs."
        )
    if len(latents) == 1:
        return [Destination(path)]
    return [Destination(path.with_stem(f"{path.stem}-{latent.stem}")) for latent in latents]


def _check_nothing_is_overwritten(destinations: Sequence[Destination], inputs: Sequence[Path]) -> None:
    # Names that differ only in case are one file on Windows and macOS.
    if len({str(destination).casefold() for destination in destinations}) < len(destinations):
        raise InputError("Two latents have the same name, so one's output would replace the other's. Rename one.")
    for destination in destinations:
        if destination.path.is_file() and any(path.exists() and destination.path.samefile(path) for path in inputs):
            raise InputError(f"The output {destination} is one of the inputs. Choose another name.")


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _job_for(autoencoder: Autoencoder, path: Path, options: Options) -> Job:
    latent = load_latent(path, _naming(path)(lambda shape: check_shape(shape, autoencoder.description)))
    with _naming(path):
        return autoencoder.job(latent, options)


def _write(job: Job, destination: Destination, fps: Fraction) -> None:
    started = time.perf_counter()
    with logging_redirect_tqdm(), tqdm(total=job.frame_count, unit="frame", desc=destination.path.name) as bar:

        def show(done: int, total: int) -> None:
            bar.update(done - bar.n)

        destination.write(job.stream(torch.device("cpu"), show), job.shape, fps)
    print(f"Wrote {destination} in {time.perf_counter() - started:.1f} s: {job}.")


def run(args: argparse.Namespace) -> int:
    options = Options(args.route, args.vram_budget, args.seed, args.algorithm)
    options.check()
    destinations = _destinations(args.output, args.latents)
    vae = local_path(args.vae)
    _check_nothing_is_overwritten(destinations, [vae, *(path.expanduser() for path in args.latents)])
    autoencoder = load_one_direction(DECODE, vae, args.device, DTYPES.get(args.dtype))
    fps = args.fps or Fraction(autoencoder.description.frame_rate)
    # Everything is checked before anything is decoded. Latents are read twice so that only one is in memory.
    for path, destination in zip(args.latents, destinations, strict=True):
        destination.check(_job_for(autoencoder, path, options).shape)
    for path, destination in zip(args.latents, destinations, strict=True):
        _write(_job_for(autoencoder, path, options), destination, fps)
    return 0
