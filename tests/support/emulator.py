"""Runs the sm80, sm75 and simt kernels' own source on the CPU, so that their logic is tested without a GPU.

Only the three headers of inline PTX are replaced. This shows nothing about timing, or about what NVRTC makes of them.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from comfyui_tacit.kernels import routes
from comfyui_tacit.kernels import self_test as self_tests
from comfyui_tacit.kernels.gemm import self_test as gemm_self_test
from comfyui_tacit.kernels.layout import resize
from comfyui_tacit.kernels.runtime import launch, trust
from comfyui_tacit.kernels.runtime.card import Card

from .checks import skip_outside_ci

STAND_INS = Path(__file__).parent / "emulated"
RTX_4090 = Card("NVIDIA GeForce RTX 4090", (8, 9), 128)
_HAS_CUPY = importlib.util.find_spec("cupy") is not None
# A shadow stack would refuse the jumps between fibres.
FLAGS = [
    "-std=c++17", "-O1", "-march=native", "-fno-strict-aliasing", "-fno-exceptions", "-fcf-protection=none", "-w",
    "-pipe", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique",
]  # fmt: skip
# Reading the C++ library would be most of the linker's work.
LIBRARIES = ["-nodefaultlibs", "-lm", "-lc", "-lgcc"]


@functools.cache
def _library(variant):
    files = variant.headers | {"kernel.cu": variant.source}
    defines = [option for option in variant.options if option.startswith("-D")]
    digest = hashlib.sha256(repr((files, defines)).encode()).hexdigest()
    library = Path(os.environ["TACIT_TESTS_SHARED"], f"{digest}.so")
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as name:
            folder = Path(name)
            for file, text in files.items():
                (folder / file).write_text(text)
            shutil.copytree(STAND_INS, folder, dirs_exist_ok=True)
            command = ["g++", *FLAGS, *defines, "launch.cpp", *LIBRARIES, "-o", "kernel.so"]
            subprocess.run(command, cwd=folder, check=True)
            (folder / "kernel.so").replace(library)
    return ctypes.CDLL(str(library))


class EmulatedKernel:
    def __init__(self, variant, device):
        self._variant = variant

    def launch(self, grid, threads, params):
        _library(self._variant).launch(*grid, threads, ctypes.byref(params))
        launch.launch_counts[self._variant.name] += 1


def forget_routes():
    for once in (
        trust._tested,
        launch.load_all,
        launch.load_kernel,
        resize._tested_kernel,
        routes.trusted_winograd,
        routes.check_arithmetic,
        routes.check_attention,
    ):
        once.forget()


@contextlib.contextmanager
def emulating(card=RTX_4090, self_test=False):
    """Within the block, a forced route runs on CPU tensors as it would on `card`."""
    if not shutil.which("g++"):
        skip_outside_ci("needs g++")
    if not _HAS_CUPY:
        skip_outside_ci("needs CuPy, through which an emulated route asks NVRTC for its target")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "Kernel", EmulatedKernel)
        patch.setattr(launch, "compile_all", lambda variants: None)
        patch.setattr(routes, "card_of", lambda device: card)
        patch.setattr(trust, "card_of", lambda device: card)
        patch.setattr(resize, "card_of", lambda device: card)
        if not self_test:
            patch.setattr(self_tests, "check_known_answer", lambda *_: None)
            patch.setattr(self_tests, "check_attention", lambda *_: None)
            patch.setattr(self_tests, "check_winograd", lambda *_: None)
            patch.setattr(gemm_self_test, "check_known_product", lambda route: None)
        forget_routes()
        try:
            yield
        finally:
            forget_routes()
