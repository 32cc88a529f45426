"""compute-sanitizer finds no stray access and no race in any kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from comfyui_tacit.kernels.routes import KERNEL_ROUTES

from support.odd_shapes import GEFORCES


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, from the CUDA toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("route", [pytest.param(name, marks=pytest.mark.gpu(name)) for name in KERNEL_ROUTES])
def test_odd_shapes_are_clean(route, tool):
    kernels = [f"conv_{route}", f"gemm_{route}", "channel_norm", "channels_last", "pack_weights", "resize"]
    kernels += [f"conv_{route}_half_pairs", f"conv_{route}_pairs"] * (route in GEFORCES)
    kernels += ["conv_sm90_frame_pairs", "attention_sm90", "box_sums"] * (route == "sm90")
    kernels += ["group_row_sums", "group_totals", "group_norm", *["attention"] * (route in ("sm90", "sm80"))]
    kernels = sorted(
        [*kernels, "enlarge", "pixel_patches"]
        + ["winograd_input", "winograd_output", "winograd_weights"] * (route != "simt")
    )
    script = f"import conftest, support.odd_shapes; support.odd_shapes.run({route!r}, {tool!r})"
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command += ["--kernel-name", f"regex=^({'|'.join(kernels)})", sys.executable, "-c", script]
    # With torch's cache, a stray access would land in memory that looks allocated.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert " ".join(["launched", *kernels]) in done.stdout
    assert " 0 errors" in done.stdout or "(0 errors, 0 warnings)" in done.stdout
