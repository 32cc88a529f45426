"""SD 1.5 on a healthy machine and on one whose cuBLAS fails."""

import pytest
import torch

from comfyui_tacit.benchmarks.seeded.sd15_stages import STAGES, build, output_of, protected

from .faults import routes_taken


def run_broken(device):
    """For a process in which cuBLAS fails."""
    results = {}
    for stage in STAGES:
        stock = build(stage, device)
        with pytest.raises(RuntimeError, match="CUBLAS_STATUS_NOT_SUPPORTED"):
            output_of(stage, stock)
        with routes_taken() as routes, routes_taken("conv_") as convolutions:
            output = output_of(stage, protected(stage, stock))
        results[stage] = {"output": output, "routes": sorted(routes | convolutions - {"torch"})}
        print(f"{stage} multiplied on {sorted(routes)} and convolved on {sorted(convolutions)}")
        with pytest.raises(RuntimeError, match="CUBLAS_STATUS_NOT_SUPPORTED"):
            output_of(stage, stock)
    return results


def run_healthy(device):
    results = {}
    for stage in STAGES:
        output = output_of(stage, build(stage, device))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = output_of(stage, build(stage, device, exact=True))
        results[stage] = {"output": output, "exact": exact}
    return results


def assert_as_close_to_fp32(broken, healthy):
    """Going around cuBLAS rounds differently, but no worse."""
    for stage in STAGES:
        exact = healthy[stage]["exact"]
        ours, stock = (float((run[stage]["output"] - exact).norm() / exact.norm()) for run in (broken, healthy))
        print(f"{stage}: error against fp32 {ours:.1e}, and {stock:.1e} on a healthy machine")
        assert exact.std() > 0.05
        assert stock < 0.1
        assert ours <= 2 * stock + 5e-5
