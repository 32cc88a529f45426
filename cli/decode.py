"""`tacit decode`."""

import argparse
from fractions import Fraction
from pathlib import Path

import torch

from ..files.frame_files import FILE_SUFFIXES, MAX_FPS, MIN_FPS, Destination
from ..files.hub import local_path
from ..files.latent_file import load_latent
from ..vae.autoencoder import Autoencoder, load_one_direction
from ..vae.devices import DTYPES
from ..vae.job import Job
from ..vae.latent import check_shape
from ..vae.network.direction import DECODE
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
    parser.add_argument("latents", nargs="+", type=Path, metavar="LATENT", help="a .latent or single-tensor file")
    add_vae_arguments(
        parser,
        f"a file ({', '.join(FILE_SUFFIXES)}) or a folder for PNGs; several latents give OUT-<latent name> each",
    )
    parser.add_argument("--fps", type=_frame_rate, metavar="N", help="default: 16 with the Wan 2.1 VAE, else 24")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for the noise that LTX adds; default: 0")


def _destinations(args: argparse.Namespace) -> list[Destination]:
    output, names = Output(args.output, FILE_SUFFIXES, "PNGs"), [latent.stem for latent in args.latents]
    check_names_differ(names, args.latents)
    if output.is_folder:
        return [Destination(output.path, name) for name in names]
    return [Destination(path) for path in output.files(names)]


def _job_for(autoencoder: Autoencoder, path: Path, options: Options) -> Job:
    latent = load_latent(path, naming(path)(lambda shape: check_shape(shape, autoencoder.description)))
    with naming(path):
        return autoencoder.job(latent, options)


def _write(job: Job, destination: Destination, fps: Fraction) -> None:
    with reporting(job, destination, destination.path.name) as progress:
        destination.write(job.stream(torch.device("cpu"), progress), job.shape, fps)


def run(args: argparse.Namespace) -> int:
    options, destinations = checked_options(args, args.seed), _destinations(args)
    vae = local_path(args.vae)
    inputs = [vae, *(path.expanduser() for path in args.latents)]
    check_inputs_survive([destination.path for destination in destinations], inputs)
    autoencoder = load_one_direction(DECODE, vae, args.device, DTYPES.get(args.dtype))
    fps = args.fps or Fraction(autoencoder.description.frame_rate)
    # Everything is checked before anything is decoded. Latents are read twice so that only one is in memory.
    for path, destination in zip(args.latents, destinations, strict=True):
        destination.check(_job_for(autoencoder, path, options).shape)
    for path, destination in zip(args.latents, destinations, strict=True):
        _write(_job_for(autoencoder, path, options), destination, fps)
    return 0
