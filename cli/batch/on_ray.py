"""Spreads a batch's items over Ray's workers."""

import argparse
import contextlib
import dataclasses
import functools
import logging
import os
import socket
from collections.abc import Callable, Generator, Iterator, Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...adapters.ray_pool import LOCAL, Lost, Pool, connected
from ...atomic import scratch_in
from ...errors import InputError, RouteError, TacitError
from ...log import logger
from .items import Item, Outcome, Worker, attempt, message_of

MakeWorker = Callable[[argparse.Namespace], Worker]


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 10_000:
        raise argparse.ArgumentTypeError(f"{text!r} is no number of workers, such as 2")
    return int(text)


def add_ray_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ray", nargs="?", const=LOCAL, metavar="ADDRESS",
        help="spread the inputs over this machine's GPUs, or over the Ray cluster at ADDRESS",
    )  # fmt: skip
    parser.add_argument(
        "--workers", type=_count, metavar="N", help="with --ray; default: one for each GPU, or else for each node"
    )


def check_ray_arguments(args: argparse.Namespace) -> None:
    if args.ray is None:
        if args.workers:
            raise InputError("--workers counts Ray's workers. Add --ray.")
    elif args.device not in (None, "cpu", "cuda"):
        raise InputError("Ray gives each worker its GPU. Leave out --device, and choose with CUDA_VISIBLE_DEVICES.")
    elif args.ray not in (LOCAL, "auto") and (":" not in args.ray or os.path.exists(args.ray)):
        raise InputError(f"{args.ray!r} is no address of Ray's, such as auto or head:6379. Put --ray after the inputs.")
    elif args.ray.startswith("ray://"):
        raise InputError("Ray's client is not supported. Run this on a node of the cluster, with `--ray auto`.")


class _Request(NamedTuple):
    item: Item
    only_checks: bool

    def __str__(self) -> str:
        return str(self.item.source)


class _Server:
    """Lives in a Ray worker."""

    def __init__(self, make_worker: MakeWorker, args: argparse.Namespace, probe: Path, threads: int) -> None:
        if not probe.exists():
            raise InputError(
                f"The Ray worker on {socket.gethostname()} does not share the folder {probe.parent}. "
                "Write to storage that every node has at the same path."
            )
        if threads:
            torch.set_num_threads(threads)
        self._log = BufferingHandler(capacity=10_000)
        self._log.setLevel(logging.WARNING)
        logger.addHandler(self._log)
        self._worker = make_worker(args)

    def __call__(self, request: _Request) -> tuple[Outcome, list[str]]:
        """With the warnings, which nobody would read in Ray's logs."""
        worker, item = self._worker, request.item
        if request.only_checks:
            outcome = attempt(worker.check, item)
        else:
            outcome = attempt(lambda: worker.write(item, worker.read(item, in_batch=False)))
        if outcome.error:  # Not every error survives pickling.
            kind = InputError if isinstance(outcome.error, InputError | RouteError) else TacitError
            outcome = dataclasses.replace(outcome, error=kind(message_of(outcome.error)))
        warnings = [record.getMessage() for record in self._log.buffer]
        self._log.flush()
        return outcome, warnings


@contextlib.contextmanager
def _probe_near(folder: Path) -> Iterator[Path]:
    """A file that a worker sees only if it shares the output's storage."""
    probe = scratch_in(next(path for path in (folder, *folder.parents) if path.exists()))
    probe.touch()
    try:
        yield probe
    finally:
        probe.unlink(missing_ok=True)


def _pool(ray: Any, make_worker: MakeWorker, args: argparse.Namespace, items: int, probe: Path) -> Pool:
    resources = ray.cluster_resources()
    gpus = 0 if args.device == "cpu" else int(resources.get("GPU", 0))
    if args.device == "cuda" and not gpus and args.ray == LOCAL:
        raise InputError("Ray finds no GPU on this machine. Leave out --device, or run `tacit doctor`.")
    if args.ray == LOCAL and 0 < gpus < (args.workers or 0):
        raise InputError(f"Each worker takes a GPU, and this machine has {gpus}. Ask for fewer --workers.")
    uses_gpus = bool(gpus) or args.device == "cuda"
    nodes = sum(node["Alive"] for node in ray.nodes())
    size = min(items, args.workers or gpus or nodes)
    # Ray would leave each worker one thread, unless the user has set a number.
    threads = 0 if "OMP_NUM_THREADS" in os.environ else max(1, int(resources.get("CPU", 1)) // max(size, nodes))
    vae = os.path.abspath(path) if os.path.exists(path := os.path.expanduser(args.vae)) else args.vae
    own = argparse.Namespace(**vars(args) | {"vae": vae, "device": "cuda" if uses_gpus else "cpu"})
    print(f"Starting {size} Ray worker{'s' * (size > 1)} on {own.device}.", flush=True)
    make_server = functools.partial(_Server, make_worker, own, probe, threads)
    return Pool(ray, make_server, size, num_gpus=int(uses_gpus), num_cpus=0, scheduling_strategy="SPREAD")


def outcomes_on_ray(
    make_worker: MakeWorker, args: argparse.Namespace, items: Sequence[Item], checks_first: bool
) -> Generator[tuple[Item, Outcome], None, None]:
    with _probe_near(items[0].folder) as probe, connected(args.ray) as ray:
        pool = _pool(ray, make_worker, args, len(items), probe)
        for only_checks in (True, False) if checks_first else (False,):
            for index, answer in pool.answers([_Request(item, only_checks) for item in items]):
                if isinstance(answer, Lost):
                    lost = TacitError(f"{items[index].source}: {answer.reason}. Try it alone, without --ray.")
                    answer = Outcome(error=lost), []
                outcome, warnings = answer
                for warning in warnings:
                    logger.warning("%s", warning)
                yield items[index], outcome
