"""What a run tells its user: progress and times on standard error, results on standard output."""

import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .graph import GraphError, Node


@dataclass
class _NodeRecord:
    id: str
    class_type: str
    seconds: float | None = None
    """None for a node that did not finish."""
    cached: bool = False
    files: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.id} ({self.class_type})"


def saved_names(shown: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The (subfolder, file name) of each file in the output folder that a node shows."""
    for items in shown.values():
        for item in items if isinstance(items, list | tuple) else []:
            if isinstance(item, dict) and item.get("type") == "output" and "filename" in item:
                yield str(item.get("subfolder") or ""), str(item["filename"])


class Report:
    def __init__(self, prints_results: bool) -> None:
        self._prints_results = prints_results
        self._records: dict[str, _NodeRecord] = {}
        self._running: _NodeRecord | None = None
        self._bar: tqdm | None = None
        self._run_started = self._node_started = time.perf_counter()

    def _record(self, node_id: str, class_type: str) -> _NodeRecord:
        return self._records.setdefault(node_id, _NodeRecord(node_id, class_type))

    def start(self, node_id: str, class_type: str) -> None:
        self.finish()
        self._running, self._node_started = self._record(node_id, class_type), time.perf_counter()

    def progress(self, done: int, total: int) -> None:
        if self._bar is None or self._bar.total != total or done < self._bar.n:
            self.close_bar()
            self._bar = tqdm(total=total, desc=str(self._running or ""), leave=False)
        self._bar.update(done - self._bar.n)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def finish(self) -> None:
        """The running node has ended."""
        self.close_bar()
        if record := self._running:
            record.seconds = round((record.seconds or 0) + time.perf_counter() - self._node_started, 3)
            print(f"{record.seconds:8.2f} s  {record}", file=sys.stderr)
        self._running = None

    def cached(self, node_id: str, class_type: str) -> None:
        record = self._record(node_id, class_type)
        record.cached, record.seconds = True, 0.0
        print(f"{'cached':>10}  {record}", file=sys.stderr)

    def results(self, node: Node, shown: Mapping[str, Any], files: list[Path]) -> None:
        """`shown` is what the node returned for the browser."""
        record, text = self._record(node.id, node.class_type), shown.get("text") or []
        record.files = [str(path.absolute()) for path in files]
        record.text = [str(item) for item in (text if isinstance(text, list | tuple) else [text])]
        if not self._prints_results:
            return
        # A report that is wired to Preview as Text comes from both nodes.
        sources = [self._records[link.node] for link in node.links.values() if link.node in self._records]
        for item in record.text:
            if not any(item in source.text for source in sources):
                print(item)
        if files:
            print(f"Wrote {files[0]}" + (f" to {files[-1].name}, {len(files)} files" if len(files) > 1 else ""))

    def summary(self, error: BaseException | None = None) -> dict[str, Any]:
        """For --json."""
        status = "success" if error is None else "interrupted" if isinstance(error, KeyboardInterrupt) else "error"
        return {
            "status": status,
            "seconds": round(time.perf_counter() - self._run_started, 3),
            "files": [path for record in self._records.values() for path in record.files],
            "nodes": [asdict(record) for record in self._records.values()],
            "error": str(error) if status == "error" else None,
            "problems": [asdict(problem) for problem in error.problems] if isinstance(error, GraphError) else [],
        }
