"""Each way in which CuPy can be broken is told apart, and mended by the commands that its error gives."""

import sys

import pytest
import torch

from comfyui_tacit.errors import RouteError
from comfyui_tacit.kernels.routes import open_route
from comfyui_tacit.kernels.runtime import cupy_import
from comfyui_tacit.kernels.runtime.nvrtc_library import find_nvrtc

from support.emulator import emulating
from support.sandbox import NVRTC_FILE, Sandbox

LOAD_CUPY = """
from comfyui_tacit.errors import RouteError
from comfyui_tacit.kernels.runtime.cupy_import import cupy_cuda
try:
    cupy_cuda()
except RouteError as error:
    print(error)
"""
NVRTC = "nvidia-cuda-nvrtc-cu12"
# As CuPy words it on Windows.
FAILING_IMPORT = {
    "cupy/__init__.py": "raise ImportError('===\\nFailed to import CuPy.\\nnvrtc64_120_0.dll -> found') "
    "from ImportError('DLL load failed while importing _core')"
}


@pytest.fixture
def sandbox(tmp_path):
    sandbox = Sandbox(tmp_path)
    sandbox.add_torch("12.8")
    sandbox.add("numpy", "1.26.4")
    return sandbox


def complaint(sandbox):
    result = sandbox.run("-c", LOAD_CUPY)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_mended_by_its_advice(sandbox, words):
    message = complaint(sandbox)
    assert words in message
    sandbox.follow(message)
    assert complaint(sandbox) == ""
    assert sandbox.packages == {"torch": "2.8.0+local", "numpy": "1.26.4", "cupy-cuda12x": "13.6.0", NVRTC: "12.8.93"}


@pytest.mark.parametrize(
    ("cupys", "words"),
    [
        ([], "CuPy is not installed"),
        ([("cupy-cuda13x", "13.6.0")], "cupy-cuda13x is for CUDA 13, but torch is built for CUDA 12.8"),
        ([("cupy-cuda11x", "13.6.0"), ("cupy-cuda12x", "13.6.0")], "cupy-cuda11x and cupy-cuda12x are installed"),
        ([("cupy-cuda12x", "14.2.0", FAILING_IMPORT)], "CuPy 14.2.0 needs NumPy 2, but NumPy is 1.26.4"),
        ([("cupy-cuda12x", "13.6.0", FAILING_IMPORT)], "cannot be loaded (DLL load failed while importing _core)"),
    ],
)
def test_a_fault_in_cupy(sandbox, cupys, words):
    sandbox.add(NVRTC, "12.8.93")
    for cupy in cupys:
        sandbox.add(*cupy)
    assert_mended_by_its_advice(sandbox, words)


def test_a_cupy_whose_files_went_with_a_second_one(sandbox):
    sandbox.add(NVRTC, "12.8.93")
    sandbox.add("cupy-cuda12x", "13.6.0")
    for path in (sandbox.site_packages / "cupy").iterdir():
        path.unlink()
    assert_mended_by_its_advice(sandbox, "CuPy is not installed")


@pytest.mark.parametrize("wheel_is_listed", [False, True])
def test_no_nvrtc(sandbox, wheel_is_listed):
    sandbox.add("cupy-cuda12x", "13.6.0")
    if wheel_is_listed:
        sandbox.add(NVRTC, "12.8.93")
        (sandbox.site_packages / NVRTC_FILE).unlink()
    assert_mended_by_its_advice(sandbox, "cannot load NVRTC")


def test_a_missing_driver_is_not_blamed_on_a_package(sandbox):
    failing = "class nvrtc:\n def getVersion(): raise RuntimeError('cudaErrorInsufficientDriver')"
    sandbox.add("cupy-cuda12x", "13.6.0", {"cupy/cuda.py": failing})
    assert "newest NVIDIA driver" in complaint(sandbox)


def test_the_commands_reach_the_user_through_the_loader_every_time(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    with emulating():
        for _ in range(2):
            with pytest.raises(RouteError, match=r"sm80 cannot run: .* install cupy-cuda[^`]*`, and restart\. Route"):
                open_route("sm80", torch.device("cpu"), torch.float16, [])


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loader")
def test_a_cupy_that_asks_the_loader_by_name_gets_the_real_nvrtc_from_its_wheel(sandbox):
    cuda = cupy_import._cuda()
    *_, library = find_nvrtc(cuda)
    by_name = f"import ctypes, os\nclass nvrtc:\n def getVersion(): ctypes.CDLL({library.name!r}, os.RTLD_NOLOAD)"
    sandbox.add_torch(cuda)
    sandbox.add("cupy", "13.6.0", {"cupy/__init__.py": "", "cupy/cuda.py": by_name})
    assert "cannot load NVRTC" in complaint(sandbox)
    (sandbox.site_packages / "nvidia").symlink_to(library.parents[2])
    assert complaint(sandbox) == ""


@pytest.mark.parametrize(
    ("platform", "cuda", "folder", "names"),
    [
        ("win32", "12.8", "torch/lib", ["nvrtc-builtins64_128.dll", "nvrtc64_120_0.dll"]),
        ("win32", "11.8", "torch/lib", ["nvrtc-builtins64_118.dll", "nvrtc64_112_0.dll"]),
        ("win32", "13.0", "nvidia/cu13/bin/x86_64", ["nvrtc-builtins64_130.dll", "nvrtc64_130_0.dll"]),
        ("linux", "12.4", "nvidia/cuda_nvrtc/lib", ["libnvrtc-builtins.so.12.4", "libnvrtc.so.12"]),
        ("linux", "13.0", "nvidia/cu13/lib", ["libnvrtc-builtins.so.13.0", "libnvrtc.so.13"]),
    ],
)
def test_nvrtc_is_found_in_each_layout_and_only_for_its_own_cuda(monkeypatch, tmp_path, platform, cuda, folder, names):
    (tmp_path / folder).mkdir(parents=True)
    for name in [*names, "nvrtc64_120_0.alt.dll", "libnvrtc.alt.so.12"]:
        (tmp_path / folder / name).touch()
    monkeypatch.setattr("torch.__file__", str(tmp_path / "torch" / "__init__.py"))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(sys, "platform", platform)
    assert find_nvrtc(cuda) == [tmp_path / folder / name for name in names]
    assert find_nvrtc("14.0") == []
