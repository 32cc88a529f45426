"""The compiler and its disk cache. None of it needs a GPU."""

import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from comfyui_tacit.errors import RouteError
from comfyui_tacit.kernels.conv.channel_norm import norm_variant
from comfyui_tacit.kernels.runtime import compiler
from comfyui_tacit.kernels.runtime.card import Card
from comfyui_tacit.kernels.runtime.target import Target

from support.checks import tacit_warnings

SMALL = norm_variant(Target("sm_90a", torch.bfloat16, False))
ELF = b"\x7fELF"


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The variants that reach NVRTC, given an empty cache."""
    monkeypatch.setenv("TACIT_CACHE_DIR", str(tmp_path / "kernel cache é"))
    compiled, run_nvrtc = [], compiler.run_nvrtc
    monkeypatch.setattr(compiler, "run_nvrtc", lambda variant: compiled.append(variant) or run_nvrtc(variant))
    return compiled


def cubin_in_a_new_process(variant):
    return compiler.cubin_of.__wrapped__(variant)


def test_a_second_process_reads_the_cache(compilations):
    assert cubin_in_a_new_process(SMALL) == cubin_in_a_new_process(SMALL)
    assert compilations == [SMALL]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-100], lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]])
def test_a_damaged_entry_is_recompiled_and_mended(compilations, damage):
    cubin, path = cubin_in_a_new_process(SMALL), compiler.cache_path(SMALL)
    path.write_bytes(damage(path.read_bytes()))
    assert [cubin_in_a_new_process(SMALL) for _ in range(2)] == [cubin, cubin]
    assert len(compilations) == 2


def test_concurrent_writers_leave_one_whole_entry(compilations):
    with ThreadPoolExecutor(4) as pool:
        [cubin] = set(pool.map(cubin_in_a_new_process, [SMALL] * 4))
    compilations.clear()
    assert cubin_in_a_new_process(SMALL) == cubin
    assert (compilations, list(compiler.cache_folder().iterdir())) == ([], [compiler.cache_path(SMALL)])


def test_an_unwritable_cache_only_warns(compilations, caplog):
    compiler.cache_folder().write_text("a file where the folder should be")
    assert cubin_in_a_new_process(SMALL).startswith(ELF)
    [warning] = tacit_warnings(caplog)
    assert "TACIT_CACHE_DIR" in warning


def test_the_key_covers_all_that_shapes_the_code(monkeypatch):
    variants = [
        SMALL,
        norm_variant(Target("sm_90a", torch.float16, False)),
        norm_variant(Target("sm_80", torch.bfloat16, False)),
        dataclasses.replace(SMALL, generated_headers=(("numerics.cuh", ""),)),
    ]
    paths = {compiler.cache_path(variant) for variant in variants}
    monkeypatch.setattr(compiler.cupy_cuda().nvrtc, "getVersion", lambda: (99, 0))
    assert len(paths | {compiler.cache_path(SMALL)}) == len(variants) + 1


def test_a_failed_compilation_carries_the_compilers_words():
    with pytest.raises(RouteError, match="deliberately broken"):
        compiler.run_nvrtc(
            dataclasses.replace(SMALL, generated_headers=(("numerics.cuh", "#error deliberately broken"),))
        )


def test_without_cupy_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    with pytest.raises(RouteError, match=r"-m pip install cupy-cuda1\dx"):
        compiler.compile_all([SMALL])


@pytest.mark.parametrize(
    ("card", "architecture"),
    [
        (Card("RTX 3060", (8, 6), 28), "sm_86"),
        (Card("a card newer than NVRTC", (12, 0), 170), "compute_90"),
        (Card("AMD Radeon RX 7900 XT [ZLUDA]", (8, 8), 42), "compute_75"),
    ],
)
def test_a_card_gets_its_own_machine_code_or_else_ptx(monkeypatch, card, architecture):
    monkeypatch.setattr(compiler.cupy_cuda().nvrtc, "getSupportedArchs", lambda: (75, 80, 86, 89, 90))
    assert compiler.architecture_for(card) == architecture
    code, _ = compiler.run_nvrtc(norm_variant(Target(architecture, torch.float32, True)))
    assert code.startswith(ELF) if architecture.startswith("sm_") else b".entry channel_norm" in code


def test_a_card_older_than_nvrtc_is_sent_to_cuda_12(monkeypatch):
    monkeypatch.setattr(compiler.cupy_cuda().nvrtc, "getSupportedArchs", lambda: (75, 80))
    with pytest.raises(RouteError, match=r"GTX 1080.*CUDA 12 build of torch"):
        compiler.architecture_for(Card("GTX 1080", (6, 1), 20))
