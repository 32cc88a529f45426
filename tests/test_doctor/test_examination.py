"""`tacit doctor`, on this machine, on broken Pythons, and on imitated cards whose kernels run emulated."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from comfyui_tacit import matmul, safe_gemm
from comfyui_tacit.cli import main
from comfyui_tacit.doctor import cards, cublas, driver, examination, toolchain, torch_build
from comfyui_tacit.doctor.driver import Driver
from comfyui_tacit.errors import RouteError
from comfyui_tacit.kernels.routes import KERNEL_ROUTES
from comfyui_tacit.kernels.runtime import cupy_import
from comfyui_tacit.kernels.runtime.card import Card

from support.emulator import RTX_4090, EmulatedKernel, emulating
from support.faults import failing_cublas
from support.folders import refusing_new_files
from support.sandbox import ROOT, Sandbox

DRIVER = Driver("580.88", (13, 0), (RTX_4090.name,))
ZLUDA = Card("AMD Radeon RX 7900 XT [ZLUDA]", (8, 8), 42)
NO_DRIVER = RuntimeError("Found no NVIDIA driver on your system.")


def failing(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def by_subject(findings):
    grouped = {}
    for finding in findings:
        grouped[finding.subject] = f"{grouped.get(finding.subject, '')}{finding}\n"
    return grouped


def examined(*faults):
    """The printed lines of each subject, given that exactly these subjects are at fault."""
    findings = list(examination.examine())
    assert {finding.subject for finding in findings if finding.status == "fault"} == set(faults), findings
    assert all(finding.fix for finding in findings if finding.status == "fault")
    return by_subject(findings)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Makes the doctor see a driver and a card. The CPU stands in for the card."""
    monkeypatch.setenv("TACIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TACIT_SKIP_ROUTES", ",".join(KERNEL_ROUTES))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cupy_import.cupy_cuda()  # While torch's CUDA is still the real one.

    def imitate(card=RTX_4090, seen=DRIVER, cuda="13.0", hip=None, init=lambda: None, built=("sm_75", "sm_86")):
        monkeypatch.setattr(examination, "read_driver", lambda: seen)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=24 * 2**30))
        monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91002)
        monkeypatch.setattr(torch_build, "cuda_devices", lambda: [torch.device("cpu")])
        monkeypatch.setattr("comfyui_tacit.kernels.runtime.card.card_of", lambda device: card)

    return imitate


def test_on_this_machine_nothing_is_at_fault_and_json_says_the_same(capsys):
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert text.endswith("\nNothing is at fault.\n")
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] is True
    statuses = {finding["subject"]: finding["status"] for finding in report["findings"]}
    assert statuses["CuPy"] == statuses["NVRTC"] == statuses["Kernel cache"] == "ok"
    assert all(subject in text for subject in statuses)


@pytest.mark.gpu("sm90")
def test_on_hopper_every_route_passes():
    lines = examined()
    assert all("passes its self-test" in lines[f"Route {name}"] for name in KERNEL_ROUTES)
    assert "route sm90 in bf16" in lines["Decoding"]
    assert all(lines[subject].startswith("ok") for subject in ("Driver", "torch on the card", "cuBLAS", "cuDNN"))


@pytest.mark.gpu
def test_after_a_real_fault_on_the_card_it_says_to_restart(tmp_path):
    code = f"""
import runpy, sys, torch
torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")]
sys.argv = ["tacit", "doctor"]
runpy.run_path({str(ROOT)!r}, run_name="__main__")
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "Restart ComfyUI" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("torch_code", [None, "raise OSError('libcudnn.so.9: cannot open shared object file')"])
def test_it_reports_where_torch_cannot_be_imported(tmp_path, torch_code):
    sandbox = Sandbox(tmp_path)
    sandbox.add("cupy-cuda12x", "13.6.0")
    if torch_code:
        sandbox.add_torch("12.8", code=torch_code)
    result = sandbox.run(ROOT, "doctor", "--json")
    assert (result.returncode, result.stderr) == (1, "")
    report = json.loads(result.stdout)
    findings = {finding["subject"]: finding for finding in report["findings"]}
    assert report["ok"] is False
    assert ("libcudnn.so.9" if torch_code else "No module named 'torch'") in findings["torch"]["detail"]
    assert ("afresh" if torch_code else "the Python that runs ComfyUI") in findings["torch"]["fix"]
    assert ("pip install safetensors" in result.stdout) == bool(torch_code)
    assert "cupy-cuda12x 13.6.0" in findings["CuPy"]["detail"]

    other_command = sandbox.run("-m", "comfyui_tacit", "decode")
    assert other_command.returncode == 1
    [line] = other_command.stderr.splitlines()
    assert "`tacit doctor`" in line


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        ("print('580.88, NVIDIA A\\n580.88, NVIDIA B')", "ok", "580.88, for CUDA up to 13.0, NVIDIA A, NVIDIA B"),
        (
            "print('Failed to initialize NVML: Driver/library version mismatch'); exit(18)",
            "fault",
            "Restart the computer",
        ),
        ("print('No devices were found'); exit(6)", "note", "No devices were found"),
        ("import time; time.sleep(5)", "note", "timed out"),
    ],
)
def test_what_nvidia_smi_says(monkeypatch, tmp_path, script, status, words):
    (tmp_path / "smi.py").write_text(script)
    name, start = ("nvidia-smi.bat", "@") if sys.platform == "win32" else ("nvidia-smi", "#!/bin/sh\nexec ")
    (tmp_path / name).write_text(f'{start}"{sys.executable}" "{tmp_path / "smi.py"}"\n')
    (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(driver, "_PATIENCE_SECONDS", 1 if words == "timed out" else 60)
    monkeypatch.setattr(driver, "_newest_cuda", lambda: (13, 0))
    finding = driver.check_driver(driver.read_driver())
    assert finding.status == status
    assert words in str(finding)


@pytest.mark.parametrize(
    "build", [{"cuda": None}, {"cuda": None, "hip": "6.4"}, {"init": failing(NO_DRIVER)}], ids=["cpu", "rocm", "cuda"]
)
def test_without_an_nvidia_card_a_missing_cupy_is_no_fault(machine, monkeypatch, build):
    machine(seen=Driver(), **build)
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    lines = examined()
    assert "torch alone" in lines["CUDA"]
    assert "Only kernels on an NVIDIA card" in lines["CuPy"]


def test_a_hidden_card_is_no_fault(machine, monkeypatch):
    machine(init=failing(RuntimeError("No CUDA GPUs are available")))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES= hides" in examined()["CUDA"]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        ({"cuda": None}, "built without CUDA"),
        ({"init": failing(NO_DRIVER)}, "newest driver"),
        ({"init": failing(RuntimeError("CUDA unknown error")), "seen": Driver()}, "Restart the computer"),
        (
            {"init": failing(RuntimeError("too old")), "seen": Driver("550.1", (12, 4), ("A",))},
            "torchaudio for CUDA 12",
        ),
    ],
)
def test_a_card_that_torch_cannot_use(machine, build, words):
    machine(**build)
    lines = examined("CUDA")
    assert words in lines["CUDA"]
    assert lines["NVRTC"].startswith("ok")


@pytest.mark.parametrize(
    ("built", "capability", "served"),
    [
        (["sm_80", "sm_86"], (8, 9), True),
        (["sm_86"], (8, 0), False),
        (["sm_86", "sm_90"], (12, 0), False),
        (["sm_90", "compute_90"], (12, 0), True),
        (["compute_90a"], (12, 0), False),
        (["sm_90a"], (9, 0), True),
        (["sm_100a"], (10, 3), False),
        (["sm_100f"], (10, 3), True),
        (["sm_75", "compute_120"], (6, 1), False),
    ],
)
def test_which_cards_a_build_of_torch_serves(built, capability, served):
    assert torch_build.build_serves(built, capability) == served


@pytest.mark.parametrize(
    ("card", "error", "words"),
    [
        (Card("RTX 5090", (12, 0), 170), "no kernel image is available", "for CUDA 12.8 or newer"),
        (RTX_4090, "an illegal memory access was encountered", "Restart ComfyUI"),
        (RTX_4090, "out of memory", "The card is full"),
        (ZLUDA, "named symbol not found", "patch ZLUDA's libraries"),
    ],
)
def test_torchs_own_kernels_fail(machine, monkeypatch, card, error, words):
    machine(card)
    monkeypatch.setattr(torch_build, "_run_a_torch_kernel", failing(RuntimeError(f"CUDA error: {error}")))
    lines = examined("torch on the card")
    assert words in lines["torch on the card"]
    assert "not tested" in lines["Routes"]


def test_cards_older_and_newer_than_nvrtc(machine):
    machine(Card("GT 730", (3, 5), 2))
    assert "CUDA 12.6 or older" in examined("Kernel target")["Kernel target"]
    machine(Card("RTX 9090", (20, 0), 400))
    assert "newer than NVRTC" in examined()["Kernel target"]


def test_a_broken_cudnn_is_a_fault_and_one_that_is_turned_off_is_not(machine, monkeypatch):
    machine()
    monkeypatch.setattr(torch.backends.cudnn, "version", failing(RuntimeError("cuDNN version incompatibility")))
    lines = examined("cuDNN")
    assert "LD_LIBRARY_PATH" in lines["cuDNN"]
    assert "Route simt" in lines
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert "turned off" in examined()["cuDNN"]


@pytest.mark.parametrize(
    ("card", "when", "words"),
    [
        (
            ZLUDA,
            lambda call: True,
            ["fp32 (all), fp16 (all), bf16 (all): CUBLAS_STATUS_NOT_SUPPORTED", "patch ZLUDA's"],
        ),
        (RTX_4090, lambda call: call.name == "addmm", ["fp32 (with a bias)", "DISABLE_ADDMM_CUDA_LT=1"]),
        (RTX_4090, lambda call: call.dtype != torch.float32, ["  fp16 (all), bf16 (all)", "different installs"]),
    ],
)
def test_a_broken_cublas_is_found_even_inside_safe_gemm(machine, monkeypatch, card, when, words):
    machine(card)
    files = ["/usr/local/cuda/lib64/libcublas.so.12", "/venv/nvidia/cublas/lib/libcublasLt.so.12"]
    monkeypatch.setattr(cublas, "_loaded_libraries", lambda: files)
    with failing_cublas(when), safe_gemm():
        line = examined("cuBLAS")["cuBLAS"]
    assert all(part in line for part in [*words, *files, "TACIT_SAFE_GEMM=1"]), line


def test_a_cublas_that_is_silently_wrong_needs_a_forced_route(machine, monkeypatch):
    machine()
    monkeypatch.setattr(torch, "bmm", lambda a, b: a)
    line = examined("cuBLAS")["cuBLAS"]
    assert "fp32 (batched)" in line
    assert "route simt" in line


def test_it_lists_what_safe_gemm_has_stopped_trying(machine):
    machine()
    assert "Safe GEMM" not in examined()
    with failing_cublas(lambda call: call.operands[0].shape == (3, 4)):
        matmul(torch.ones(3, 4), torch.ones(4, 4))
        assert "fp32 products on cpu skip route torch" in examined()["Safe GEMM"]


@pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build of torch on Linux")
def test_it_finds_the_cublas_files_that_torch_loaded():
    assert {file.rpartition("/")[2].partition(".")[0] for file in cublas._loaded_libraries()} == {
        "libcublas",
        "libcublasLt",
    }


def test_with_a_card_a_broken_cupy_is_one_fault_and_not_one_for_each_route(machine, monkeypatch, capsys):
    machine()
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    assert "pip install cupy-cuda13x" in examined("CuPy")["CuPy"]
    assert main(["doctor"]) == 1
    assert capsys.readouterr().out.endswith("At fault: CuPy.\n")


def test_an_nvrtc_that_loads_but_cannot_compile(machine, monkeypatch):
    machine()
    nvrtc = cupy_import.cupy_cuda().nvrtc
    monkeypatch.setattr(nvrtc, "compileProgram", failing(nvrtc.NVRTCError(7)))
    assert "pip install" in examined("NVRTC")["NVRTC"]


def test_the_cache_is_probed_and_not_created(machine, tmp_path):
    machine()
    assert "0 compiled" in examined()["Kernel cache"]
    assert not list(tmp_path.iterdir())
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert "TACIT_CACHE_DIR" in examined("Kernel cache")["Kernel cache"]


def test_on_zluda_simt_passes_its_self_test_and_the_other_routes_are_no_fault(machine, monkeypatch):
    machine(ZLUDA, Driver(newest_cuda=(12, 4)))
    monkeypatch.delenv("TACIT_SKIP_ROUTES")
    monkeypatch.setattr(KERNEL_ROUTES["simt"], "dtypes", (torch.float16,))
    with emulating(ZLUDA, self_test=True):
        lines = examined()
    assert "fp16: passes its self-test" in lines["Route simt"]
    assert all("not used" in lines[f"Route {name}"] for name in ("sm90", "sm80", "sm75"))
    assert all(advice in lines["ZLUDA"] for advice in ("patch ZLUDA's", "DISABLE_ADDMM_CUDA_LT=1", "ROCm"))


def test_a_route_whose_kernels_write_nothing_is_at_fault(machine, monkeypatch):
    machine()
    monkeypatch.setenv("TACIT_SKIP_ROUTES", "sm80,simt")
    monkeypatch.setattr(EmulatedKernel, "launch", lambda *args: None)
    with emulating(self_test=True):
        lines = examined("Route sm75")
    assert "values wrong" in lines["Route sm75"]
    assert "TACIT_SKIP_ROUTES=sm75" in lines["Route sm75"]
    assert "TACIT_SKIP_ROUTES lists it" in lines["Route simt"]


def test_a_route_is_reported_for_each_dtype(machine, monkeypatch):
    def fail_in_bf16(name, device, dtype):
        if (name, dtype) == ("simt", torch.bfloat16):
            raise RouteError("it is deliberately broken")

    machine()
    monkeypatch.setattr(cards, "trusted_route", lambda *args: None)
    monkeypatch.setattr(cards, "trusted_gemm", fail_in_bf16)
    lines = examined("Route simt")["Route simt"]
    assert " bf16: it is deliberately broken" in lines
    assert "fp16, fp32: passes" in lines or "fp32, fp16: passes" in lines


@pytest.mark.parametrize(
    ("owner", "check", "subject"),
    [
        (examination, "read_driver", "Driver"),
        (toolchain, "cache_folder", "Kernel cache"),
        (cards, "describe_card", "Card cpu"),
    ],
)
def test_a_check_that_raises_does_not_stop_the_others(machine, monkeypatch, owner, check, subject):
    machine()
    monkeypatch.setattr(owner, check, failing(KeyError("surprise")))
    lines = examined(subject)
    assert "KeyError: 'surprise'" in lines[subject]
    assert "Decoding" in lines


def test_a_cache_that_refuses_files_is_asked_only_once():
    with refusing_new_files():
        assert toolchain.check_cache().status == "fault"


@pytest.mark.parametrize(
    ("version", "status"),
    [("2.4.1", "note"), ("2.5.0a0+872d972e41.nv24.08", "note"), ("2.5.0", "ok"), ("2.10.0+cu130", "ok")],
)
def test_a_torch_that_accelerate_declines_gets_a_note(monkeypatch, version, status):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    assert next(torch_build.check_torch()).status == status
