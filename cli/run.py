"""`tacit run`."""

import argparse
import contextlib
import json
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from tqdm.contrib.logging import logging_redirect_tqdm

from ..errors import InputError
from ..log import decode_logger
from ..runner.catalog import Catalog
from ..runner.folders import Folders
from ..runner.graph import Graph, to_api
from ..runner.limits import SILENCE_SECONDS
from ..runner.reading.documents import read_document
from ..runner.reading.loading import load_graph
from ..runner.report import Report

_DAY = 86_400


class _Runner(Protocol):
    catalog: Catalog

    def run(self, graph: Graph, ui_workflow: dict[str, Any] | None) -> None: ...


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _DAY:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and up to {_DAY}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workflow", type=_path, metavar="WORKFLOW",
        help="JSON from Save or Export (API), YAML, or a picture, video, sound or .latent that ComfyUI saved",
    )  # fmt: skip
    parser.add_argument(
        "--set", action="append", default=[], dest="settings", metavar="ID.INPUT=VALUE",
        help="change one input; ID is the id, title or type of a node or a subgraph; may be repeated",
    )  # fmt: skip
    parser.add_argument(
        "--input-dir",
        type=_path,
        metavar="DIR",
        help="with --server, its files are uploaded; default: the workflow's folder",
    )
    parser.add_argument(
        "--models-dir", type=_path, metavar="DIR",
        help="holds VAEs, or folders such as vae/ and checkpoints/; default: the workflow's folder",
    )  # fmt: skip
    parser.add_argument("--output-dir", type=_path, default=Path("output"), metavar="DIR", help="default: output")
    parser.add_argument("--device", help="such as cuda:1 or cpu; default: the GPU if there is one")
    parser.add_argument("--dry-run", action="store_true", help="only check the graph, and print it as API-format JSON")
    parser.add_argument("--json", action="store_true", help="print the outcome, files and times as JSON")
    parser.add_argument(
        "--timeout", type=_seconds, metavar="SECONDS",
        help=f"give up on a ComfyUI that answers nothing for this long; default with --server: {SILENCE_SECONDS}",
    )  # fmt: skip
    parser.add_argument(
        "--accelerate", action="store_true",
        help="run every VAE through Tacit, with no change to the graph; the built-in runner always does",
    )  # fmt: skip
    parser.add_argument(
        "--disable-metadata", action="store_true", help="leave the graph out of the files that are saved"
    )
    host = parser.add_mutually_exclusive_group()
    host.add_argument("--comfyui", type=_path, metavar="DIR", help="start the ComfyUI in DIR for this run")
    host.add_argument("--server", metavar="URL", help="use a running ComfyUI, and fetch what it saves")


def _folders(args: argparse.Namespace) -> Folders:
    if args.server is not None and (args.models_dir or args.device or args.disable_metadata):
        raise InputError(
            "A running server has its own folders of models, its own device and its own choice about metadata. "
            "Leave those options out, or use --comfyui."
        )
    for option, folder in (("--input-dir", args.input_dir), ("--models-dir", args.models_dir)):
        if folder and not folder.is_dir():
            raise InputError(f"{option} {folder} is not a folder. Give one that exists.")
    beside = args.workflow.absolute().parent
    return Folders(args.input_dir or beside, args.models_dir or beside, args.output_dir)


@contextlib.contextmanager
def _runner(args: argparse.Namespace, folders: Folders, report: Report) -> Iterator[_Runner]:
    # Imported late: torch takes seconds, and a bad file or a remote run need not wait for it.
    if args.server is None and args.comfyui is None:
        from ..runner.built_in import built_in_runner

        with built_in_runner(folders, args.device, report) as runner:
            runner.saves_metadata = not args.disable_metadata
            yield runner
        return

    from ..runner.launch import launched_comfyui
    from ..runner.server import Client, ServerRunner

    with contextlib.ExitStack() as stack:
        if args.server is not None:
            client = Client(args.server, args.timeout or SILENCE_SECONDS)
        else:
            flags = getattr(args, "verbose", False), not args.disable_metadata
            client = stack.enter_context(launched_comfyui(args.comfyui, folders, args.device, *flags))
            # Giving up would stop it, and lose what it has sampled.
            client.timeout = args.timeout or _DAY
        on_server = ServerRunner(client, folders, report, fetches=args.server is not None)
        if args.accelerate:
            on_server.accelerate()
        yield on_server


@contextlib.contextmanager
def _showing_routes() -> Iterator[None]:
    """As ComfyUI's console does."""
    level = decode_logger.level
    decode_logger.setLevel(logging.INFO)
    try:
        with logging_redirect_tqdm():
            yield
    finally:
        decode_logger.setLevel(level)


def _check_and_run(args: argparse.Namespace, report: Report) -> Graph:
    document, folders = read_document(args.workflow), _folders(args)
    if not args.dry_run:
        folders.check_output()
    # With --json or --dry-run, nothing that a library prints may get into the JSON.
    output = sys.stderr if args.json or args.dry_run else sys.stdout
    with (
        contextlib.redirect_stdout(output),
        _showing_routes(),
        _runner(args, folders, report) as runner,
        contextlib.ExitStack() as on_exit,
    ):
        on_exit.callback(report.close_bar)
        graph = load_graph(document, runner.catalog, args.settings)
        if not args.dry_run:
            # The canvas goes into saved pictures, and after --set it would reopen with values that did not make them.
            runner.run(graph, document.content if document.is_ui_format and not args.settings else None)
    return graph


def run(args: argparse.Namespace) -> int:
    report = Report(prints_results=not args.json)
    try:
        graph = _check_and_run(args, report)
    except (Exception, KeyboardInterrupt) as error:
        if args.json:
            print(json.dumps(report.summary(error), indent=2))
        raise
    if args.dry_run or args.json:
        print(json.dumps(to_api(graph) if args.dry_run else report.summary(), indent=2))
    return 0
