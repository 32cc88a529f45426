"""How much slower SD 1.5 runs through the Safe GEMM nodes when cuBLAS really fails and cuDNN is off."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from ..errors import TacitError
from .harness.cublas_shim import can_break_cublas, environment_with_broken_cublas
from .harness.report import Row
from .harness.turns import Outcome, Program, measure_in_turns
from .seeded.sd15_stages import STAGES

_HEALTHY = "healthy, stock"


def _programs(device: torch.device, comfyui_dir: Path, broken_environment: Mapping[str, str]) -> dict[str, Program]:
    def code(broken: bool) -> str:
        arguments = (str(comfyui_dir.absolute()), str(device), broken)
        return f"from comfyui_tacit.benchmarks.sd15_timing import time_stages; time_stages{arguments!a}"

    return {
        _HEALTHY: Program(code(broken=False)),
        "broken": Program(code(broken=True), broken_environment),
        "broken, no CuPy": Program(f"import sys; sys.modules['cupy'] = None; {code(broken=True)}", broken_environment),
    }


def _rows(outcomes: Mapping[str, Outcome]) -> list[Row]:
    healthy = outcomes[_HEALTHY].figures
    rows: list[Row] = []
    for stage, title in STAGES.items():
        for machine, outcome in outcomes.items():
            if not outcome.failure:
                figures = outcome.figures[stage]
                slowdown = figures["ms"] / healthy[stage]["ms"] if healthy else ""
                rows.append({"stage": title, "cuBLAS": machine, "ms": figures["ms"], "slowdown": slowdown, **figures})
    return rows + [{"cuBLAS": name, "note": outcome.failure} for name, outcome in outcomes.items() if outcome.failure]


def broken_cublas_rows(device: torch.device, comfyui_dir: Path) -> list[Row]:
    if not can_break_cublas():
        return [{"note": "not measured: breaking cuBLAS needs Linux and gcc"}]
    with tempfile.TemporaryDirectory() as folder:
        try:
            environment = environment_with_broken_cublas(Path(folder))
        except TacitError as error:
            return [{"note": str(error)}]
        return _rows(measure_in_turns(_programs(device, comfyui_dir, environment), Path(folder)))
