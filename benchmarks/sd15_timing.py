"""Times each stage of SD 1.5, in a child process of the broken-cuBLAS benchmark."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch

from ..errors import TacitError
from ..kernels.runtime.launch import launch_counts
from ..kernels.safe_gemm.cublas_check import cublas_fails_on
from .harness.measure import median_seconds
from .harness.report import Row
from .harness.rivals import import_comfyui
from .harness.turns import measure_in_turn
from .seeded.sd15_stages import STAGES, build, output_of, protected

_RUNS, _FEWEST_RUNS, _ENOUGH_SECONDS = 7, 3, 4


def _figures(run: Callable[[], object]) -> Row:
    before = launch_counts.copy()
    run()  # The host takes longer over the first run after a change of model.
    launched = sorted(launch_counts - before)

    def routes(prefix: str) -> str:
        return ", ".join(name.removeprefix(prefix) for name in launched if name.startswith(prefix))

    seconds = median_seconds(run, _RUNS, _ENOUGH_SECONDS, _FEWEST_RUNS)
    return {"ms": 1000 * seconds, "products": routes("gemm_"), "convolutions": routes("conv_")}


def time_stages(comfyui_dir: str, device_name: str, broken: bool) -> None:
    device = torch.device(device_name)
    torch.backends.cudnn.enabled = not broken
    import_comfyui(Path(comfyui_dir))
    if cublas_fails_on(device) != broken:
        raise TacitError("the preloaded library did not break cuBLAS" if broken else "cuBLAS is not healthy here")
    runs = {}
    for stage in STAGES:
        network = build(stage, device)
        runs[stage] = functools.partial(output_of, stage, protected(stage, network) if broken else network)
        runs[stage]()
    measure_in_turn(lambda: {stage: _figures(run) for stage, run in runs.items()})
