"""Compiling the kernels, and their disk cache. None of it needs a GPU."""

import dataclasses
import itertools
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from comfyui_tacit.errors import RouteError
from comfyui_tacit.kernels import compiler
from comfyui_tacit.kernels.channel_norm import norm_variant
from comfyui_tacit.kernels.conv import ConvLayer
from comfyui_tacit.kernels.conv_sm90 import variants_for
from comfyui_tacit.kernels.conv_sm90_tiles import choose_tile

from support.checks import tacit_warnings

SMALL = norm_variant("sm_90a", torch.bfloat16)
ELF = b"\x7fELF"


def every_variant():
    shapes = [{"space_taps": 1}, {"space_taps": 3}, {"space_taps": 3, "upsample": True}]
    layers = [
        ConvLayer(32, channels, 1, float_output=float_output, **shape)
        for channels, shape, float_output in itertools.product(range(1, 800), shapes, (False, True))
    ]
    return sorted(variants_for(layers, torch.bfloat16) | variants_for(layers, torch.float16), key=repr)


@pytest.fixture(scope="module")
def reports():
    variants = every_variant()
    with ThreadPoolExecutor() as pool:
        return dict(zip(variants, pool.map(compiler.run_nvrtc, variants), strict=True))


@pytest.mark.parametrize(
    "variant", every_variant(), ids=lambda v: "-".join([v.name, *(str(x) for _, x in v.defines[:5])])
)
def test_every_kernel_compiles_to_fast_code(reports, variant):
    cubin, report = reports[variant]
    assert cubin.startswith(ELF)
    # ptxas warns when it runs wgmma one at a time or ignores the register split.
    assert "Performance Loss" not in report
    assert "warning" not in report
    # A few addresses spill between tiles; spilled sums would show as hundreds of bytes.
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 32


def test_sources_need_no_toolkit_header():
    for path in compiler.SOURCE_FOLDER.iterdir():
        assert "#include <" not in path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (ConvLayer(8, 8, 1, 5), "1x5x5"),
        (ConvLayer(8, 8, 4, 3), "4x3x3"),
        (ConvLayer(8, 8, 3, 1, frame_split=4), "at most 2"),
        (ConvLayer(8, 8, 1, 1, upsample=True), "upsampling"),
    ],
)
def test_a_layer_without_a_tile_is_refused_with_the_reason(layer, reason):
    with pytest.raises(RouteError, match=reason):
        choose_tile(layer)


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
        norm_variant("sm_90a", torch.float16),
        norm_variant("sm_80", torch.bfloat16),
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
