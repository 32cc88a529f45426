"""Every kernel compiles for every card that its route serves, and fits there. None of it needs a GPU.

A sample of the variants is compiled. `make test-every-kernel` compiles them all.
"""

import dataclasses
import functools
import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from comfyui_tacit.benchmarks.harness.throttle import copy_sources, rate_variant
from comfyui_tacit.errors import UnsuitedRouteError
from comfyui_tacit.kernels.conv.arithmetic import DIRECT, Arithmetic
from comfyui_tacit.kernels.conv.box_upsampling import box_sums_variant
from comfyui_tacit.kernels.conv.channel_norm import norm_variant
from comfyui_tacit.kernels.conv.fused_attention import HEAD_WIDTHS
from comfyui_tacit.kernels.conv.group_norm import group_norm_variants
from comfyui_tacit.kernels.conv.layer import ConvLayer
from comfyui_tacit.kernels.conv.pack_weights import pack_variant
from comfyui_tacit.kernels.conv.pixel_patches import patches_variant
from comfyui_tacit.kernels.conv.problem import Axis, Problem, Storage
from comfyui_tacit.kernels.conv.winograd_transforms import ALONG_TIME, IN_SPACE, WIDE_ALONG_TIME, transform_variants
from comfyui_tacit.kernels.gemm.routes import GEMM_ROUTES
from comfyui_tacit.kernels.layout.channels_last import channels_last_variant
from comfyui_tacit.kernels.layout.enlarge import enlarge_variant
from comfyui_tacit.kernels.layout.resize import resize_variant
from comfyui_tacit.kernels.routes import KERNEL_ROUTES
from comfyui_tacit.kernels.runtime import compiler
from comfyui_tacit.kernels.runtime.card import Card

from support.nvrtc import compile_with
from support.routes import GPU

# The most shared memory that a block may have, in KiB, from NVIDIA's table of compute capabilities.
CARDS = {
    Card("GeForce RTX 2060", (7, 5), 30): 64,
    Card("A100", (8, 0), 108): 163,
    Card("GeForce RTX 3060", (8, 6), 28): 99,
    Card("GeForce RTX 4090", (8, 9), 128): 99,
    Card("H100", (9, 0), 132): 227,
    Card("B200", (10, 0), 148): 227,
    Card("GeForce RTX 5090", (12, 0), 170): 99,
}
# (taps to a side, upsampling, storage, a norm's shift): all that the families' layers and conv3d can ask for.
KINDS = [
    *((taps, False, storage, False) for taps in (1, 3) for storage in (Storage.RUNS, Storage.ELEMENTS)),
    (3, False, Storage.RUNS, True),
    (2, True, Storage.RUNS, False),
    *((taps, taps == 2, Storage.FLOATS, False) for taps in (1, 2, 3)),
]


@functools.cache
def every_tile(route):
    tiles = set()
    workstation = dataclasses.replace(route.card, name=route.card.name.removeprefix("GeForce "))
    twins = route, type(route)(workstation, GPU, route.dtype)
    for (taps, upsample, storage, shifts), channels in itertools.product(KINDS, range(8, 800, 8)):
        axis = Axis(64, 64, taps)
        problem = Problem(axis, axis, axis, 32, channels, storage=storage, upsample=upsample, shifts=shifts)
        arithmetics = {DIRECT, *(own.fastest_arithmetic(problem, fits) for own in twins for fits in (False, True))}
        arithmetics |= {own._replace(half_sums=False) for own in arithmetics if storage == Storage.RUNS}
        # Only a bf16 network has row pairs on operands that are not known to fit fp16, and only in its stream.
        unused = route.dtype == torch.float16 or storage == Storage.ELEMENTS
        arithmetics -= {Arithmetic(row_pairs=True)} if unused else set()
        if route.name == "sm90":
            # It also has a kernel for a still, and for each type of a norm's result.
            arithmetics |= {route.fastest_arithmetic(dataclasses.replace(problem, time=Axis(1, 1, 1)), fits_fp16=True)}
            arithmetics -= {Arithmetic(frame_pairs=True)} if unused else set()
            if upsample and storage == Storage.RUNS:
                arithmetics.add(route.fastest_upsampling(ConvLayer(32, channels, 1, 3, upsample=True, norm=True)))
        in_fp16 = {False, route.name == "sm90" and route.dtype == torch.bfloat16 and storage == Storage.RUNS}
        for arithmetic, fp16_normed in itertools.product(arithmetics, in_fp16):
            tiles.add(route.choose_tile(dataclasses.replace(problem, arithmetic=arithmetic, fp16_normed=fp16_normed)))
    return sorted(tiles, key=repr)


@functools.cache
def routes_of(name, card):
    try:
        return [KERNEL_ROUTES[name](card, GPU, dtype) for dtype in KERNEL_ROUTES[name].dtypes]
    except UnsuitedRouteError:
        return []


def variants_of(routes):
    variants = []
    for route in routes:
        variants += [
            v(route.target)
            for v in (norm_variant, pack_variant, channels_last_variant, enlarge_variant, patches_variant)
        ]
        variants += [*map(route.variant, every_tile(route)), *group_norm_variants(route.target)]
        variants += [own.variant for own in map(route.fused_attention, HEAD_WIDTHS) if own]
        variants += [box_sums_variant(route.target)] * (route.name == "sm90")
        gemm = GEMM_ROUTES[route.name](route.card, GPU, route.dtype)
        variants += gemm.variants()
        if route.tensor_cores:
            kinds = [(IN_SPACE, route.dtype), (ALONG_TIME, route.dtype)]
            if route.has_squares and route.dtype == torch.bfloat16:
                kinds += [(shape, torch.float16) for shape in (IN_SPACE, ALONG_TIME, WIDE_ALONG_TIME)]
            variants += [own for kind in kinds for own in transform_variants(route.target, *kind)]
            variants += list({*map(gemm.slab_variant, range(8, 800, 8))}) * (route.dtype == torch.float16)
    if routes[0].name == "simt":
        variants += [resize_variant(routes[0].target.architecture, size) for size in (1, 2, 4)]
    return variants


def features_of(variant):
    """What a sample must cover: each value of each source's options, and each main loop on each architecture."""
    features = {(variant.file or variant.name, define) for define in variant.defines}
    is_main_loop = variant.name.startswith(("conv_", "gemm_")) and not re.search(r"\d_pairs", variant.name)
    return features | {variant.name, (variant.name if is_main_loop else "any", variant.architecture)}


def covering_sample(variants):
    # Among equals the largest tile is taken, since it is the first to spill.
    candidates = {variant: features_of(variant) for variant in sorted(variants, key=lambda v: -v.shared_bytes)}
    sample, covered = [], set()
    while gain := (best := max(candidates.items(), key=lambda item: len(item[1] - covered)))[1] - covered:
        sample.append(best[0])
        covered |= gain
    return sample


@pytest.fixture(scope="module")
def sampled(request):
    return list if request.config.getoption("--every-kernel") else covering_sample


def on_all_cores(work, items):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return zip(items, list(pool.map(work, items)), strict=True)


SERVED = [(name, card) for name in KERNEL_ROUTES for card in CARDS if routes_of(name, card)]


@pytest.fixture(scope="module")
def to_compile(sampled):
    return set(sampled([variant for served in SERVED for variant in variants_of(routes_of(*served))]))


def test_the_sample_covers_every_source_architecture_and_option():
    variants = [variant for served in SERVED for variant in variants_of(routes_of(*served))]
    sample = covering_sample(variants)
    assert len(sample) < len(set(variants)) / 4
    assert set().union(*map(features_of, sample)) == set().union(*map(features_of, variants))
    assert {variant.file or variant.name for variant in sample} == {p.stem for p in compiler.SOURCE_FOLDER.glob("*.cu")}


def test_which_cards_each_route_serves():
    served = {name: [card.capability for route, card in SERVED if route == name] for name in KERNEL_ROUTES}
    every = [card.capability for card in CARDS]
    assert served == {"sm90": [(9, 0)], "sm80": every[1:], "sm75": every, "simt": every}


@pytest.mark.parametrize(("name", "card"), SERVED, ids=lambda value: getattr(value, "name", value))
def test_every_kernel_compiles_to_fast_code_that_fits(name, card, to_compile):
    own_limit = {"sm80": 99, "sm75": 64, "simt": 48}.get(name, CARDS[card])
    variants = variants_of(routes_of(name, card))
    for variant in variants:
        assert variant.architecture.rstrip("a") == "sm_{}{}".format(*card.capability)
        assert variant.shared_bytes <= min(CARDS[card], own_limit) * 1024, variant
    chosen = to_compile.intersection(variants)
    assert any(variant.name == f"conv_{name}" for variant in chosen)
    for variant, (cubin, report) in on_all_cores(compiler.run_nvrtc, list(chosen)):
        assert cubin.startswith(b"\x7fELF"), variant
        # Static shared memory would come on top. ptxas warns when it runs wgmma one at a time.
        assert not re.search("smem|Performance Loss|warning", report), report
        # A few addresses spill; spilled sums, or a copy of the argument, would show as hundreds of bytes.
        allowed = 0 if variant.file == "conv_row_pairs" else 64
        assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= allowed, (variant.options, report)


@pytest.fixture(scope="module")
def cuda12_nvrtc():
    folder = Path(os.environ.get("NVRTC12_DIR") or Path(__file__).parents[2] / ".venv" / "nvrtc12")
    libraries = [*folder.rglob("libnvrtc.so.12"), *folder.rglob("nvrtc64_120_0.dll")]
    if not libraries:
        pytest.fail(f"No CUDA 12 NVRTC in {folder}. Run `make test`, or set NVRTC12_DIR.", pytrace=False)
    return libraries[0]


def test_simt_compiles_for_gtx_10_and_needs_nothing_that_zluda_lacks(cuda12_nvrtc, sampled, monkeypatch):
    # The installed NVRTC may be too new to know the card.
    monkeypatch.setattr(compiler.cupy_cuda().nvrtc, "getSupportedArchs", lambda: (61,))
    variants = variants_of(routes_of("simt", Card("GTX 1080", (6, 1), 20)))
    assert all(variant.shared_bytes <= 48 * 1024 for variant in variants)
    for variant, (cubin, ptx) in on_all_cores(functools.partial(compile_with, cuda12_nvrtc), sampled(variants)):
        assert cubin.startswith(b"\x7fELF")
        assert ".target sm_61" in ptx
        assert not re.search(r"mma\.|ldmatrix|cp\.async|bf16|tanh", ptx), variant


def test_sm75_needs_no_async_copy():
    [route] = routes_of("sm75", Card("a card newer than NVRTC", (99, 0), 1))
    ptx, _ = compiler.run_nvrtc(route.variant(next(tile for tile in every_tile(route) if tile.arithmetic == DIRECT)))
    assert b"mma.sync.aligned.m16n8k8" in ptx
    assert not re.search(rb"cp\.async|m16n8k16", ptx)


@pytest.mark.parametrize("name", ["sm80", "sm75"])
def test_the_geforce_benchmarks_throttle_only_adds_products(name, tmp_path, monkeypatch):
    route = routes_of(name, Card("a card newer than NVRTC", (99, 0), 1))[0]

    def products(throttled, half_sums):
        with monkeypatch.context() as patch:
            copy_sources(folder := tmp_path / f"{throttled}-{half_sums}", throttled)
            patch.setattr(compiler, "SOURCE_FOLDER", folder)
            return compiler.run_nvrtc(rate_variant(route, half_sums))[0].count(b"mma.sync")

    assert [products(True, half_sums) / products(False, half_sums) for half_sums in (True, False)] == [2, 4]


def test_sources_need_no_toolkit_header():
    for path in compiler.SOURCE_FOLDER.iterdir():
        assert "#include <" not in path.read_text(encoding="utf-8")


def test_tiles_follow_the_cards_shared_memory():
    axis = Axis(64, 64, 3)
    depths = {
        card.name: KERNEL_ROUTES["sm80"](card, GPU, torch.bfloat16)
        .choose_tile(Problem(axis, axis, axis, 96, 96))
        .block_k
        for card in CARDS
        if card.name in ("A100", "GeForce RTX 4090")
    }
    assert depths == {"A100": 32, "GeForce RTX 4090": 16}
