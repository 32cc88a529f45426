"""Child processes that start and warm up together, and are then measured strictly one at a time."""

import contextlib
import json
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .child_command import child_command

_ANSWER = "tacit-answer:"
_WARM_UP_SECONDS, _TURN_SECONDS = 150, 90


class Program(NamedTuple):
    """Python statements that end by calling `measure_in_turn`."""

    code: str
    environment: Mapping[str, str] | None = None


class Outcome(NamedTuple):
    figures: Any = None
    failure: str = ""


def measure_in_turn(measure: Callable[[], object]) -> None:
    """What a child calls once it is warm. `measure` returns something that JSON can hold."""
    print(f"\n{_ANSWER}null", flush=True)
    if sys.stdin.readline():
        print(f"\n{_ANSWER}{json.dumps(measure())}", flush=True)
        # Exiting would take the card's time during another child's turn.
        sys.stdin.readline()


class _Child:
    def __init__(self, program: Program, folder: Path) -> None:
        self._process = subprocess.Popen(
            child_command(program.code), cwd=folder, env=program.environment, bufsize=0,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        self._outcomes: queue.Queue[Outcome] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        last_words = ""
        with self._process.stdout as output:
            for line in (raw.decode(errors="replace").strip() for raw in output):
                if line.startswith(_ANSWER):
                    self._outcomes.put(Outcome(json.loads(line.removeprefix(_ANSWER))))
                # Warnings at exit, and advice on debugging CUDA, come after the line that names the error.
                elif "Error: " in line or (line and "Error: " not in last_words):
                    last_words = line
        self._outcomes.put(Outcome(failure=f"exited with status {self._process.wait()}. {last_words}".strip()))

    def answer(self, started: float, seconds: float) -> Outcome:
        try:
            return self._outcomes.get(timeout=max(0, started + seconds - time.monotonic()))
        except queue.Empty:
            self.stop()
            return Outcome(failure=f"stopped, with no answer in {seconds} s")

    def take_turn(self) -> Outcome:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # It has died, and its answer says how.
            self._process.stdin.write(b"\n")
        return self.answer(time.monotonic(), _TURN_SECONDS)

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.kill()
        self._process.stdin.close()
        # A process that is stuck in the driver outlives a kill.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)


def measure_in_turns(programs: Mapping[str, Program], folder: Path) -> dict[str, Outcome]:
    started, children = time.monotonic(), {}
    with contextlib.ExitStack() as cleanup:
        for name, program in programs.items():
            children[name] = _Child(program, folder)
            cleanup.callback(children[name].stop)
        warm = {name: child.answer(started, _WARM_UP_SECONDS) for name, child in children.items()}
        return {name: warm[name] if warm[name].failure else child.take_turn() for name, child in children.items()}
