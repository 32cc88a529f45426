"""What `tacit decode` and `tacit encode` share: options, the naming of outputs, and the progress bar."""

import argparse
import contextlib
import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ..errors import InputError
from ..files.clips import natural_order
from ..files.hub import local_path
from ..kernels.algorithms import ALGORITHMS
from ..kernels.routes import ROUTE_NAMES
from ..vae.autoencoder import Autoencoder, load_one_direction
from ..vae.budget import parse_size
from ..vae.devices import DTYPES
from ..vae.families.recognition import SUPPORTED
from ..vae.job import Job, Progress
from ..vae.latent import LATENT_FORMATS
from ..vae.network.direction import Direction
from ..vae.options import Options

MUSUBI = "musubi"
_IS_WINDOWS = os.name == "nt"


def _budget(text: str) -> int:
    try:
        return parse_size(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_vae_arguments(parser: argparse.ArgumentParser, output_help: str) -> None:
    parser.add_argument(
        "--vae", required=True, metavar="FILE",
        help=f"a file, or hf://OWNER/REPOSITORY/FILE on Hugging Face; the VAEs are {SUPPORTED}",
    )  # fmt: skip
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help=output_help)
    parser.add_argument(
        "--latent-format", choices=(*LATENT_FORMATS, MUSUBI), default="comfyui",
        help="comfyui, the default, is what ComfyUI's nodes hold; diffusers is the normalised latent of its pipelines; "
        "musubi is musubi-tuner's cache of such latents",
    )  # fmt: skip
    parser.add_argument(
        "--vram-budget", type=_budget, metavar="SIZE",
        help="the most device memory to use, weights included, such as 2GiB or 750MiB; default: what is free",
    )  # fmt: skip
    parser.add_argument("--route", choices=ROUTE_NAMES, default="auto", help="default: the fastest that works")
    parser.add_argument(
        "--algorithm", choices=ALGORITHMS, default="auto",
        help="auto, the default, suits the card; direct sums in fp32; winograd beats direct on wide VAEs",
    )  # fmt: skip
    parser.add_argument("--device", help="such as cuda:1 or cpu; default: the GPU if there is one")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bf16 on a GPU, fp32 on the CPU")


def checked_options(args: argparse.Namespace, seed: int = 0) -> Options:
    latent_format = "diffusers" if args.latent_format == MUSUBI else args.latent_format
    options = Options(args.route, args.vram_budget, seed, args.algorithm, latent_format)
    options.check()
    return options


def open_vae(direction: Direction, args: argparse.Namespace) -> Autoencoder:
    return load_one_direction(direction, local_path(args.vae), args.device, DTYPES.get(args.dtype))


def _matches(path: Path) -> list[Path]:
    """Windows' shells leave wildcards to the program. No file there has one in its name."""
    if not _IS_WINDOWS or not {"*", "?"} & set(str(path).removeprefix(path.anchor)):
        return [path]
    if matches := sorted(map(Path, glob.glob(str(path).replace("[", "[[]"))), key=natural_order):
        return matches
    raise InputError(f"No file fits {path}. Check the name.")


def input_paths(typed: Sequence[Path], args: argparse.Namespace) -> list[Path]:
    return [seen_by_workers(match, args) for path in typed for match in _matches(path.expanduser())]


def seen_by_workers(path: Path, args: argparse.Namespace) -> Path:
    """Ray's start in a folder of their own."""
    return path if args.ray is None else path.absolute()


class Output:
    """What `-o` names: a folder, or a file with one of `suffixes`."""

    def __init__(self, text: str, suffixes: Sequence[str], folder_holds: str) -> None:
        self.path = Path(text).expanduser()
        if not text or self.path.name.lower() in suffixes:
            raise InputError(f"The output has no name. Give a file such as clip{suffixes[0]}, or a folder.")
        self.is_folder = text.endswith(("/", os.sep)) or self.path.is_dir() or not self.path.suffix
        if not self.is_folder and self.path.suffix.lower() not in suffixes:
            raise InputError(
                f"Cannot write {self.path.suffix} files. End the output in {', '.join(suffixes)}, "
                f"or in {os.sep} for a folder of {folder_holds}."
            )

    def files(self, names: Sequence[str], is_batch: bool) -> list[Path]:
        """For an output that is no folder: the file itself, or in a batch one beside it for each input."""
        return [self.path.with_stem(f"{self.path.stem}-{name}") for name in names] if is_batch else [self.path]


def check_names_differ(names: Sequence[str], inputs: Sequence[object]) -> None:
    # Names that differ only in case are one file on Windows and macOS.
    owners: dict[str, object] = {}
    for name, source in zip(map(str.casefold, names), inputs, strict=True):
        if name in owners:
            raise InputError(
                f"{owners[name]} and {source} have the same name, so one's output would replace the other's. "
                "Rename one."
            )
        owners[name] = source


def _identity(path: Path) -> tuple[int, int]:
    """What `samefile` compares. A data set has too many files to compare them in pairs."""
    status = path.stat()
    return status.st_dev, status.st_ino


def check_inputs_survive(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    taken = set(map(_identity, filter(os.path.exists, inputs)))
    for output in filter(os.path.isfile, outputs):
        if _identity(output) in taken:
            raise InputError(f"The output {output} is one of the inputs. Choose another name.")


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


@contextlib.contextmanager
def progress_bar(job: Job, title: str) -> Iterator[Progress]:
    with logging_redirect_tqdm(), tqdm(total=job.frame_count, unit="frame", desc=title) as bar:

        def show(done: int, total: int) -> None:
            bar.update(done - bar.n)

        yield show
