"""NVIDIA's driver, asked directly, so that the answer does not depend on torch."""

import ctypes
import shutil
import subprocess
import sys
from dataclasses import dataclass

from .advice import UPDATE_DRIVER
from .finding import Finding

_PATIENCE_SECONDS = 20


@dataclass(frozen=True)
class Driver:
    version: str | None = None
    newest_cuda: tuple[int, int] | None = None
    card_names: tuple[str, ...] = ()
    complaint: str | None = None


def _newest_cuda() -> tuple[int, int] | None:
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000, version.value % 1000 // 10


def read_driver() -> Driver:
    newest_cuda, program = _newest_cuda(), shutil.which("nvidia-smi")
    if program is None:
        return Driver(newest_cuda=newest_cuda)
    command = [program, "--query-gpu=driver_version,name", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Driver(newest_cuda=newest_cuda, complaint=str(error))
    cards = [line.split(", ", 1) for line in answer.stdout.splitlines() if line[:1].isdigit() and ", " in line]
    if not cards:
        complaint = " ".join((answer.stdout + answer.stderr).split())
        return Driver(newest_cuda=newest_cuda, complaint=complaint or f"exit status {answer.returncode}")
    return Driver(cards[0][0], newest_cuda, tuple(name for _, name in cards))


def check_driver(driver: Driver) -> Finding:
    cuda = "for CUDA up to {}.{}".format(*driver.newest_cuda) if driver.newest_cuda else None
    if driver.card_names:
        return Finding("Driver", "ok", ", ".join(filter(None, [driver.version, cuda, *driver.card_names])))
    if driver.complaint and "mismatch" in driver.complaint:
        fix = "The driver was updated while it ran. Restart the computer."
        return Finding("Driver", "fault", f"nvidia-smi says: {driver.complaint}", fix)
    if driver.complaint:
        # The driver's tools are often installed where there is no card.
        fix = f"Only if this machine has an NVIDIA card: {UPDATE_DRIVER}"
        return Finding("Driver", "note", f"nvidia-smi finds no card: {driver.complaint}", fix)
    return Finding("Driver", "note", f"a driver {cuda}, without nvidia-smi" if cuda else "no NVIDIA driver")
