"""The broken-cuBLAS table of `tacit bench gemm`: its handshake, its notes and its rows."""

import os
from pathlib import Path

import pytest
import torch

from comfyui_tacit.benchmarks import broken_cublas, sd15_timing
from comfyui_tacit.benchmarks.harness import turns
from comfyui_tacit.benchmarks.harness.turns import Outcome, Program, measure_in_turns
from comfyui_tacit.errors import TacitError

from support.faults import failing_cublas
from support.routes import CPU

IMPORTS = "import os, time; from comfyui_tacit.benchmarks.harness.turns import measure_in_turn\n"


@pytest.fixture
def outcomes_of(tmp_path):
    return lambda **codes: measure_in_turns({name: Program(IMPORTS + codes[name]) for name in codes}, tmp_path)


def test_turns_start_when_all_are_warm_and_do_not_overlap(outcomes_of):
    code = "warm = time.time(); measure_in_turn(lambda: [warm, time.time(), time.sleep(0.1) or time.time()])"
    outcomes = outcomes_of(quick=f"print('noise', end=''); {code}", slow=f"time.sleep(0.3); {code}")
    (_, quick_start, quick_end), (slow_warm, slow_start, _) = (outcome.figures for outcome in outcomes.values())
    assert slow_warm <= quick_start < quick_end <= slow_start


def test_children_that_fail_or_hang_give_notes_and_spare_the_others(outcomes_of, monkeypatch, tmp_path):
    monkeypatch.setattr(turns, "_TURN_SECONDS", 1)
    outcomes = outcomes_of(
        cold="raise RuntimeError('no card\\nCompile with TORCH_USE_CUDA_DSA')",
        crashes="measure_in_turn(lambda: os._exit(3))",
        hangs="print(os.getpid(), file=open('pid', 'w'), flush=True); measure_in_turn(lambda: time.sleep(60))",
        sound="measure_in_turn(lambda: 7)",
    )
    assert outcomes == {
        "cold": Outcome(failure="exited with status 1. RuntimeError: no card"),
        "crashes": Outcome(failure="exited with status 3."),
        "hangs": Outcome(failure="stopped, with no answer in 1 s"),
        "sound": Outcome(7),
    }
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()


def test_a_child_that_never_warms_up_is_stopped(outcomes_of, monkeypatch):
    monkeypatch.setattr(turns, "_WARM_UP_SECONDS", 0.1)
    assert "no answer" in outcomes_of(hangs="time.sleep(60)")["hangs"].failure


def test_without_gcc_the_table_is_a_note(monkeypatch, tmp_path):
    monkeypatch.setitem(os.environ, "PATH", str(tmp_path))
    [row] = broken_cublas.broken_cublas_rows(CPU, tmp_path)
    assert "gcc" in row["note"]


def test_rows_give_the_slowdown_and_the_routes(monkeypatch, comfyui_dir):
    measured = []
    monkeypatch.setattr(sd15_timing, "STAGES", ["CLIP"])
    monkeypatch.setattr(broken_cublas, "STAGES", {"CLIP": "text encoder"})
    monkeypatch.setattr(sd15_timing, "measure_in_turn", lambda measure: measured.append(Outcome(measure())))
    monkeypatch.setattr(
        "comfyui_tacit.benchmarks.harness.measure.seconds_of", lambda run: [0.001, 0.003][len(measured)]
    )
    with torch.backends.cudnn.flags(enabled=True):
        with pytest.raises(TacitError, match="did not break cuBLAS"):
            sd15_timing.time_stages(str(comfyui_dir), "cpu", broken=True)
        sd15_timing.time_stages(str(comfyui_dir), "cpu", broken=False)
        with failing_cublas():
            sd15_timing.time_stages(str(comfyui_dir), "cpu", broken=True)
    healthy, broken = measured
    rows = broken_cublas._rows({"healthy, stock": healthy, "broken": broken, "other": Outcome(failure="why")})
    assert [(row["slowdown"], row["products"]) for row in rows[:2]] == [(1, ""), (3, "gather")]
    assert rows[2:] == [{"cuBLAS": "other", "note": "why"}]
    assert broken_cublas._rows({"healthy, stock": Outcome(failure="why"), "broken": broken})[0]["slowdown"] == ""
