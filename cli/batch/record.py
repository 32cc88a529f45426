"""What a batch tells its user: a line for each item, and a summary."""

import os
import sys
import time
import traceback
from collections.abc import Sequence
from typing import Any

from .items import Item, Outcome, message_of

_STATUSES = ("written", "skipped", "failed", "pending")


class Record:
    def __init__(self, verbose: bool) -> None:
        self._verbose, self._started = verbose, time.perf_counter()
        self._entries: dict[int, dict[str, Any]] = {}

    def expect(self, items: Sequence[Item]) -> None:
        for item in items:
            entry = {"input": str(item.source), "status": "pending", "output": None, "seconds": None, "error": None}
            self._entries[id(item)] = entry

    def skipped(self, item: Item) -> None:
        self._entries[id(item)].update(status="skipped", output=os.path.abspath(str(item.existing)))

    def add(self, item: Item, outcome: Outcome) -> None:
        entry = self._entries[id(item)]
        if outcome.error:
            entry.update(status="failed", error=message_of(outcome.error))
        elif written := outcome.written:
            entry.update(status="written", output=os.path.abspath(written.output), seconds=round(outcome.seconds, 3))
            print(f"Wrote {written.output} in {outcome.seconds:.1f} s: {written.how}.", flush=True)

    def tell_failure(self, item: Item, error: Exception) -> None:
        """Of an item after which the batch goes on."""
        if self._verbose:
            traceback.print_exception(error)
        name, message = str(item.source), message_of(error)
        print(f"tacit: {message if name in message else f'{name}: {message}'}", file=sys.stderr, flush=True)

    def inputs(self, status: str) -> list[str]:
        return [entry["input"] for entry in self._entries.values() if entry["status"] == status]

    def tally(self) -> str:
        return ", ".join(f"{count} {status}" for status in _STATUSES if (count := len(self.inputs(status))))

    def summary(self, error: BaseException | None) -> dict[str, Any]:
        """For --json."""
        status = "success" if error is None else "interrupted" if isinstance(error, KeyboardInterrupt) else "error"
        return {
            "status": status,
            "seconds": round(time.perf_counter() - self._started, 3),
            **{name: len(self.inputs(name)) for name in _STATUSES},
            "items": list(self._entries.values()),
            "error": message_of(error) if error and status == "error" else None,
        }
