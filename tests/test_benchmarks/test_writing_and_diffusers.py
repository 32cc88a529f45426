"""Two suites at a tiny size on the CPU. Their times are not looked at."""

from types import SimpleNamespace

import pytest
import torch

from comfyui_tacit.benchmarks import diffusers_vae, writing
from comfyui_tacit.cli import main


@pytest.fixture
def report(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(diffusers_vae, "_RUNS", 1)
    rows = []
    return SimpleNamespace(device=torch.device("cpu"), rows=rows, add=lambda _, table: rows.extend(table))


def test_the_files_are_about_the_size_of_the_plain_loops(report):
    writing.run(report, main, (48, 32, 5), vae_width=8)
    assert [row["output"] for row in report.rows] == ["PNGs", "MP4"]
    assert all(0.7 < row["size ratio"] < 1.1 for row in report.rows)


def test_the_accelerated_vae_is_compared_in_each_dtype(report, engine_calls):
    diffusers_vae.run(report, (16, 16, 1), vae_width=8)
    exact, *rough = (row["accelerated error"] for row in report.rows)
    assert exact < 1e-5 < min(rough) <= max(rough) < 0.05
    assert engine_calls
