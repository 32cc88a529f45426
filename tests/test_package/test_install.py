"""install.py, run as ComfyUI-Manager runs it, with the real pip and stand-in packages."""

import importlib.util
import sys

import pytest

from comfyui_tacit import environment

from support.sandbox import ROOT, Sandbox


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)


def run_install(sandbox, *flags, status=0):
    """What it printed, and the packages that it added. Nothing that was there may change."""
    before = sandbox.packages
    result = sandbox.run(ROOT / "install.py", *flags)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert before.items() <= sandbox.packages.items()
    return result.stdout, dict(sandbox.packages.items() - before.items())


@pytest.mark.parametrize(
    ("cuda", "present", "added"),
    [
        ("12.8", {"numpy": "2.2.0"}, {"cupy-cuda12x": "14.2.0", "cuda-pathfinder": "1.10.0"}),
        ("13.0", {"numpy": "2.2.0", "cuda-pathfinder": "1.10.0"}, {"cupy-cuda13x": "14.2.0"}),
        ("12.1", {"numpy": "1.26.4"}, {"cupy-cuda12x": "13.6.0"}),
        ("13.0", {"numpy": "2.2.0", "cuda-pathfinder": "1.2.0"}, {"cupy-cuda13x": "13.6.0"}),
        ("12.1", {"numpy": "1.26.4", "cupy-wheel": "12.3.0", "old": "0.1-final"}, {"cupy-cuda12x": "13.6.0"}),
    ],
)
def test_it_adds_the_newest_cupy_that_fits_what_is_there(sandbox, cuda, present, added):
    sandbox.add_torch(cuda, code="raise OSError('install.py must not need a torch that starts')")
    for name, version in present.items():
        sandbox.add(name, version)
    assert run_install(sandbox)[1] == added
    printed, added_again = run_install(sandbox)
    assert "already installed" in printed
    assert not added_again


@pytest.mark.parametrize(
    ("cuda", "hip", "cupys", "words"),
    [
        (None, None, [], "not built for NVIDIA"),
        (None, "6.4", [], "not built for NVIDIA"),
        ("11.8", None, [], "pip install cupy-cuda11x==13.6.0 numpy==2.2.0"),
        ("12.8", None, ["cupy"], "cupy is already installed"),
        ("12.8", None, ["CuPy_CUDA12x"], "cupy-cuda12x is already installed"),
        ("12.8", None, ["cupy-cuda11x"], "cupy-cuda11x is for CUDA 11"),
        ("12.8", None, ["cupy-cuda117"], "cupy-cuda117 is for CUDA 11"),
        ("12.8", None, ["cupy-rocm-5-0"], "cupy-rocm-5-0 is for ROCm"),
        ("12.8", None, ["cupy", "cupy-cuda12x"], "uninstall -y cupy cupy-cuda12x"),
    ],
)
def test_it_adds_nothing_and_says_why(sandbox, cuda, hip, cupys, words):
    sandbox.add_torch(cuda, hip)
    sandbox.add("numpy", "2.2.0")
    for name in cupys:
        sandbox.add(name, "13.6.0")
    printed, added = run_install(sandbox)
    assert words in printed
    assert not added


def test_a_numpy_that_no_cupy_accepts_is_kept_and_the_advice_works(sandbox):
    sandbox.add_torch("12.8")
    sandbox.add("numpy", "2.6.0")
    printed, added = run_install(sandbox, status=1)
    assert "runs on torch alone" in printed
    assert "NumPy 2.6.0 is too new" in printed
    assert not added
    sandbox.follow(printed[printed.index("too new") :])
    assert sandbox.packages.items() >= {"cupy-cuda12x": "14.2.0", "numpy": "2.3.0"}.items()


def test_without_torch_it_asks_for_comfyuis_python(sandbox):
    sandbox.environment["PYTHONIOENCODING"] = "ascii"
    printed, _ = run_install(sandbox, status=1)
    assert "the Python that runs ComfyUI" in printed


def test_what_an_interrupted_pip_left_behind_is_passed_over(sandbox):
    sandbox.add_torch("12.8")
    sandbox.add("cupy-cuda12x", "14.2.0")
    (sandbox.site_packages / "~umpy-2.2.0.dist-info").mkdir()
    assert "already installed" in sandbox.run(ROOT / "install.py").stdout


@pytest.mark.parametrize(
    ("cuda", "added"),
    [(None, {"cupy-cuda12x": "13.6.0", "nvidia-cuda-nvrtc-cu12": "12.9.86"}), ("13.0", {"cupy-cuda13x": "13.6.0"})],
)
def test_the_fallback_serves_only_a_torch_without_cuda(sandbox, cuda, added):
    sandbox.add_torch(cuda)
    sandbox.add("numpy", "1.26.4")
    assert run_install(sandbox, "--fallback-cuda", "12")[1] == added


@pytest.mark.parametrize(
    ("python", "modules", "uv", "commands"),
    [
        ("/env/python", ["pip", "uv"], None, ["/env/python -m pip install a"]),
        ("/c/python_embeded/python.exe", ["pip"], None, ["/c/python_embeded/python.exe -s -m pip install a"]),
        ("/env/python", ["uv"], None, ["/env/python -m uv pip install --python /env/python a"]),
        ("/env/python", [], "/bin/uv", ["/bin/uv pip install --python /env/python a"]),
        ("/env/python", [], None, ["/env/python -m ensurepip", "/env/python -m pip install a"]),
    ],
)
def test_commands_use_the_installer_that_there_is(monkeypatch, python, modules, uv, commands):
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name if name in modules else None)
    monkeypatch.setattr(environment.shutil, "which", lambda name: uv)
    assert list(map(" ".join, environment.pip_commands(["a"]))) == commands


def test_on_windows_advice_is_quoted_for_the_command_prompt(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    advice = environment.as_advice([[r"C:\My AI\python.exe", "-m", "pip", "install", "a==1.*", "numpy<2"]])
    assert advice == r'Run `"C:\My AI\python.exe" -m pip install a==1.* "numpy<2"`'


def test_requirements_txt_asks_only_for_what_comfyui_has_and_for_no_version(comfyui_dir):
    ours = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    hosts = {line.partition(">")[0] for line in (comfyui_dir / "requirements.txt").read_text().splitlines()}
    assert ours
    assert set(ours) <= hosts - {"torch", "numpy"}
