"""Prints results as Markdown tables that can be pasted into a report."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from ...atomic import replacing
from ...errors import InputError
from ...vae.devices import choose_device

Row = Mapping[str, object]


def size_label(size: Sequence[int]) -> str:
    return "x".join(map(str, size))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if value < 0.1 else f"{value:.3f}" if value < 1 else f"{value:.2f}"
    return str(value)


def markdown_table(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([_cell(row.get(column, "")) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


class Report:
    """Prints each table as it is measured, and keeps the JSON file up to date."""

    def __init__(self, json_path: Path | None) -> None:
        if not torch.cuda.is_available():
            raise InputError("The benchmark needs a CUDA GPU, and torch sees none. `tacit doctor` says more.")
        if json_path and (json_path.is_dir() or not json_path.parent.is_dir()):
            raise InputError(f"Cannot write {json_path}: name a file in a folder that exists.")
        self.device, self._json_path = choose_device("cuda"), json_path
        self._tables: dict[str, Sequence[Row]] = {}
        machine = {
            "card": torch.cuda.get_device_name(self.device),
            "CPU cores": os.cpu_count(),
            "torch": str(torch.__version__),
            "cuDNN": torch.backends.cudnn.version(),
        }
        self.add("Machine", [machine])

    def add(self, title: str, rows: Sequence[Row]) -> None:
        print(f"\n{title}\n\n{markdown_table(rows)}", flush=True)
        self._tables[title] = rows
        if self._json_path:
            with replacing(self._json_path) as scratch:
                scratch.write_text(json.dumps(self._tables, indent=2), encoding="utf-8")
