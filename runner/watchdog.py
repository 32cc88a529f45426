"""Runs a command only for as long as the process that started this script lives.

    python watchdog.py FOLDER LOG COMMAND...

A byte on standard input stops the command. So does the end of that input, which is all that a killed starter leaves,
and then FOLDER is removed too. This is a process of its own because a busy ComfyUI may never let a thread run.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence

_STOP_SECONDS = 3


def _stop_when_told(process: subprocess.Popen[bytes], orphaned: threading.Event) -> None:
    if not os.read(sys.stdin.fileno(), 1):
        orphaned.set()
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    process.kill()


def watch(folder: str, log: str, command: Sequence[str]) -> None:
    with open(log, "wb") as output:
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT)
        except OSError as error:
            output.write(str(error).encode(errors="replace"))
            return
    orphaned = threading.Event()
    threading.Thread(target=_stop_when_told, args=(process, orphaned), daemon=True).start()
    process.wait()
    if orphaned.is_set():
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    watch(sys.argv[1], sys.argv[2], sys.argv[3:])
