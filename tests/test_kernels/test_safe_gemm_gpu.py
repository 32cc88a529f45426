"""Safe GEMM in a process whose cuBLAS really fails, with cuDNN off, as under ZLUDA."""

import pytest
import torch

from support import sd15
from support.faults import with_real_broken_cublas
from support.routes import GPU

pytestmark = pytest.mark.gpu
CUPY = pytest.mark.parametrize("without_cupy", [False, True], ids=["with CuPy", "without CuPy"])
RUN_SD15 = """
from pathlib import Path
from comfyui_tacit.benchmarks.harness.rivals import import_comfyui
import_comfyui(Path({folder!r}))
from support import routes, sd15
torch.save(sd15.run_broken(routes.GPU), "broken.pt")
"""


@CUPY
def test_sd15_fails_without_the_nodes_and_matches_with_them(request, tmp_path, comfyui_dir, without_cupy):
    with with_real_broken_cublas(tmp_path, RUN_SD15.format(folder=str(comfyui_dir.absolute())), without_cupy):
        request.getfixturevalue("comfyui")
        healthy = sd15.run_healthy(GPU)
    broken = torch.load(tmp_path / "broken.pt")
    sd15.assert_as_close_to_fp32(broken, healthy)
    for stage in sd15.STAGES:
        routes = set(broken[stage]["routes"])
        assert routes <= ({"gather"} if without_cupy else {"sm90", "sm80", "sm75", "simt"}), stage
        assert routes, stage


@CUPY
@pytest.mark.parametrize("check", ["torchs_calls", "quantised_products_and_the_doctor", "our_decoder"])
def test_everything_else_survives(tmp_path, check, without_cupy):
    statement = f"from support import routes, survival; survival.check_{check}(routes.GPU)"
    with with_real_broken_cublas(tmp_path, statement, without_cupy):
        pass
