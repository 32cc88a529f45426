"""What the first decode of a process costs, with the kernel cache empty and then filled."""

import json
import os
import subprocess
import tempfile

import torch

from ..kernels.runtime.compiler import cubin_of
from .harness.child_command import child_command
from .harness.contenders import tacit_decoder
from .harness.measure import seconds_of
from .seeded.weights import seeded_latent, seeded_wan21

_CHILD_CODE = "from comfyui_tacit.benchmarks.first_decode import print_figures; print_figures()"


def _measure_in_this_process() -> dict[str, float]:
    decoder = tacit_decoder(seeded_wan21(), torch.device("cuda", torch.cuda.current_device()))
    latent = seeded_latent(832, 480, 17)
    first, second = (seconds_of(lambda: decoder.decode(latent)) for _ in range(2))
    kernels = cubin_of.cache_info().currsize
    decoder.decode(seeded_latent(520, 296, 9))
    return {
        "first decode s": first,
        "second decode s": second,
        "kernels": kernels,
        "more for a new size": cubin_of.cache_info().currsize - kernels,
    }


def print_figures() -> None:
    print(json.dumps(_measure_in_this_process()))


def first_decode_rows() -> list[dict[str, object]]:
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC has a cache of its own, which would hide the real cost.
        environment = os.environ | {"TACIT_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        for state in ("empty", "filled"):
            command = child_command(_CHILD_CODE)
            output = subprocess.run(command, env=environment, cwd=cache, stdout=subprocess.PIPE, check=True).stdout
            rows.append({"kernel cache": state, **json.loads(output.splitlines()[-1])})
    return rows
