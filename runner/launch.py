"""Starts a ComfyUI on loopback for one run, with this pack loaded, and stops it afterwards."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import yaml

from ..environment import python_command
from ..errors import InputError, TacitError
from .folders import Folders
from .server import Client, ConnectionLostError

_PACK = Path(__file__).resolve().parents[1]
_WATCHDOG = Path(__file__).with_name("watchdog.py")
_START_SECONDS, _LOG_LINES = 600, 15
_MODEL_SUFFIXES = (".safetensors", ".sft", ".pth", ".pt", ".ckpt", ".bin")
_OWN_PYTHONS = (
    *(f"{venv}/{python}" for venv in (".venv", "venv") for python in ("bin/python", "Scripts/python.exe")),
    "../python_embeded/python.exe",
)
# A module in place of a link to the pack, since Windows allows links only to administrators.
_PACK_LOADER = """\
import importlib.util, sys

spec = importlib.util.spec_from_file_location("comfyui_tacit", {path!a})
pack = sys.modules["comfyui_tacit"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(pack)
NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS = pack.NODE_CLASS_MAPPINGS, pack.NODE_DISPLAY_NAME_MAPPINGS
"""


def _checkout(folder: Path) -> Path:
    for candidate in (folder, folder / "ComfyUI"):  # The Windows portable build keeps it one level down.
        if (candidate / "main.py").is_file() and (candidate / "comfy").is_dir():
            return candidate.resolve()
    raise InputError(f"There is no ComfyUI in {folder}. Give --comfyui the folder that holds its main.py.")


def _python_for(checkout: Path) -> str:
    return next((str(checkout / name) for name in _OWN_PYTHONS if (checkout / name).is_file()), sys.executable)


def _device_flags(device: str | None, python: str) -> list[str]:
    if device is None and python == sys.executable:
        import torch

        # ComfyUI does not fall back to the CPU by itself.
        backends = (torch.cuda, torch.backends.mps, getattr(torch, "xpu", torch.cuda))
        device = None if any(backend.is_available() for backend in backends) else "cpu"
    if device == "cpu":
        return ["--cpu"]
    if match := re.fullmatch(r"cuda:(\d+)", device or ""):
        return ["--cuda-device", match[1]]
    if device in (None, "cuda", "mps"):
        return []
    raise InputError(f"ComfyUI cannot be started on the device {device!r}. Use cpu, or one such as cuda:1.")


def _model_paths(models: Path) -> dict[str, str]:
    entries = list(models.iterdir())
    # ComfyUI would import what is in custom_nodes, and this folder may have come with the workflow.
    paths = {path.name: str(path) for path in entries if path.is_dir() and re.fullmatch(r"[a-z_\d]+", path.name)}
    for reserved in ("custom_nodes", "base_path", "is_default"):
        paths.pop(reserved, None)
    if any(path.suffix in _MODEL_SUFFIXES for path in entries):
        # Each line goes in front of the one before, so vae/ comes first, as in the built-in runner.
        paths["vae"] = f"{models}\n{paths.get('vae', '')}"
    return paths


def _write_search_paths(scratch: Path, checkout: Path, models: Path) -> Path:
    sections: dict[str, dict[str, object]] = {"models": {"is_default": True, **_model_paths(models.absolute())}}
    if not any(path.resolve() == _PACK for path in (checkout / "custom_nodes").glob("*")):
        (scratch / "nodes").mkdir()
        (scratch / "nodes" / "tacit.py").write_text(_PACK_LOADER.format(path=str(_PACK / "__init__.py")))
        sections["pack"] = {"custom_nodes": str(scratch / "nodes")}
    (scratch / "paths.yaml").write_text(yaml.safe_dump(sections))
    return scratch / "paths.yaml"


def _command(checkout: Path, scratch: Path, folders: Folders, device: str | None, port: int) -> list[str]:
    for name in ("user", "front_end"):
        (scratch / name).mkdir()
    python = _python_for(checkout)
    options = {
        "--listen": "127.0.0.1",
        "--port": port,
        "--input-directory": folders.input.absolute(),
        "--output-directory": folders.output.absolute(),
        "--extra-model-paths-config": _write_search_paths(scratch, checkout, folders.models),
        # These keep it off the files of a ComfyUI that is already running from the same folder.
        "--temp-directory": scratch,
        "--user-directory": scratch / "user",
        "--database-url": "sqlite:///:memory:",
        "--front-end-root": scratch / "front_end",
    }
    words = [str(word) for pair in options.items() for word in pair]
    start = [*python_command(python), "main.py"]
    return [*start, *words, "--disable-auto-launch", "--disable-api-nodes", *_device_flags(device, python)]


def _wait_until_ready(client: Client, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            client.get("queue")
            return
        except ConnectionLostError:
            if process.poll() is not None or time.monotonic() > deadline:
                raise
        time.sleep(0.2)


def _stop(watchdog: subprocess.Popen[bytes]) -> None:
    watchdog.communicate(b"\n")


@contextlib.contextmanager
def _without_litter(input_folder: Path) -> Iterator[None]:
    """ComfyUI makes an empty 3d/ in its input folder, which here is the user's own."""
    litter = input_folder / "3d"
    was_there = litter.exists()
    try:
        yield
    finally:
        if not was_there:
            with contextlib.suppress(OSError):
                litter.rmdir()


@contextlib.contextmanager
def launched_comfyui(
    folder: Path, folders: Folders, device: str | None, shows_log: bool, saves_metadata: bool = True
) -> Iterator[Client]:
    checkout = _checkout(folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # ComfyUI imports its modules from beside main.py.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    with (
        tempfile.TemporaryDirectory(prefix="tacit-", ignore_cleanup_errors=True) as scratch,
        _without_litter(folders.input),
    ):
        command, log = _command(checkout, Path(scratch), folders, device, port), Path(scratch, "log.txt")
        command += [] if saves_metadata else ["--disable-metadata"]
        print(f"Starting ComfyUI in {checkout}.", file=sys.stderr)
        log.touch()
        # In a group of its own, so that Ctrl-C reaches only us and the running node can clean up first.
        process = subprocess.Popen(
            [sys.executable, "-I", _WATCHDOG, scratch, log, *command],
            cwd=checkout, env=environment | {"PYTHONIOENCODING": "utf-8"}, stdin=subprocess.PIPE,
            start_new_session=True, creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )  # fmt: skip
        try:
            client = Client(f"127.0.0.1:{port}")
            _wait_until_ready(client, process)
            yield client
        except ConnectionLostError as error:
            ending = "\n  ".join(log.read_text("utf-8", "replace").splitlines()[-_LOG_LINES:])
            raise TacitError(
                f"ComfyUI, run by {command[0]}, stopped or does not answer. Without a GPU, add --device cpu. If it "
                f"needs another Python or other options, start it yourself and use --server. Its log ends:\n  {ending}"
            ) from error
        finally:
            _stop(process)
            for line in log.read_text("utf-8", "replace").splitlines():
                if shows_log or "[Tacit]" in line:
                    print(line if shows_log else line[line.index("[Tacit]") :], file=sys.stderr)
