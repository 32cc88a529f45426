"""The `tacit` command: picks a sub-command, and turns its errors into one line and an exit status."""

import argparse
import importlib
import logging
import signal
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType

from ..errors import InputError, RouteError, TacitError

_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130
_COMMANDS = {
    "decode": "decode saved latents to video or pictures",
    "encode": "encode videos and pictures to latents",
    "run": "run a ComfyUI workflow without the browser",
    "doctor": "say what works on this machine, what does not, and the fix",
    "bench": "measure this GPU beside the rivals that are installed",
}


def _import_command(name: str) -> ModuleType:
    try:
        return importlib.import_module(f".{name}", __package__)
    except Exception as error:  # A broken torch fails in many ways.
        raise TacitError(f"Cannot start ({type(error).__name__}: {error}). `tacit doctor` gives the fix.") from error


def _parse(words: Sequence[str]) -> argparse.Namespace:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--verbose", action="store_true", default=argparse.SUPPRESS, help="show tracebacks")
    parser = argparse.ArgumentParser("tacit", description="Fast video VAE decoding and encoding.", parents=[common])
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    chosen = next((word for word in words if not word.startswith("-")), None)
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, parents=[common], help=summary)
        # The others stay unimported, so that the doctor does not depend on what they need.
        if name == chosen:
            command = _import_command(name)
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    return parser.parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    verbose = "--verbose" in words
    try:
        args = _parse(words)
        verbose = getattr(args, "verbose", False)
        return args.run(args)
    except KeyboardInterrupt:
        print("tacit: interrupted.", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if verbose:
            traceback.print_exc()
        known = isinstance(error, TacitError | OSError)
        message = str(error) if known else f"{type(error).__name__}: {error} (--verbose shows where)"
        print(f"tacit: {message}", file=sys.stderr)
        return _BAD_INPUT if isinstance(error, InputError | RouteError) else _FAILED


def console_script() -> None:
    logging.basicConfig(format="%(message)s")
    # Unwinding, as Ctrl-C does, removes a half-written output.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # It also stops a ComfyUI that we started, which a closing terminal does not reach. `nohup` is respected.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    # A Windows pipe's code page cannot encode every path.
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main())
