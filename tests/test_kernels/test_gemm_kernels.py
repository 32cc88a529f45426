"""Our matrix product kernels against float64, and the pad and crop kernel against torch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tacit.kernels.gemm.routes import trusted_gemm
from comfyui_tacit.kernels.layout.resize import resized
from comfyui_tacit.kernels.runtime.launch import launch_counts

from support.checks import assert_within_rounding, poisoned_allocations
from support.emulator import emulating
from support.routes import CPU, CPU_WAYS, FP16, GPU, GPU_WAYS, ONE_GPU_WAY_EACH


def inside_nan(matrices, margin):
    """A view into wider and taller matrices."""
    items, rows, columns = matrices.shape
    larger = matrices.new_full((items, rows + 1, columns + 2 * margin), torch.nan)
    return larger[:, :rows, margin : margin + columns].copy_(matrices)


LAYOUTS = {
    "by rows": lambda matrices: matrices,
    "by columns": lambda matrices: matrices.mT.contiguous().mT,
    "an aligned view": lambda matrices: inside_nan(matrices, 8),
    "an aligned view by columns": lambda matrices: inside_nan(matrices.mT, 8).mT,
    "a misaligned view": lambda matrices: inside_nan(matrices, 4),
    "every other column": lambda matrices: matrices.repeat_interleave(2, dim=2)[..., ::2],
    "one for the batch": lambda matrices: matrices[:1].expand_as(matrices),
    "one row repeated": lambda matrices: matrices[:, :1].expand_as(matrices),
}


def operands(way, items, rows, columns, depth):
    generator = torch.Generator(way.device).manual_seed(0)
    shapes = ((items, rows, depth), (items, depth, columns), (2 * columns,))
    a, b, bias = (torch.randn(shape, generator=generator, device=way.device, dtype=way.dtype) for shape in shapes)
    return a, b.div_(max(1, depth) ** 0.5), bias[::2]


def product(way, a, b, bias=None):
    route, before = trusted_gemm(way.name, way.device, way.dtype), launch_counts.copy()
    with poisoned_allocations():
        result = route.product(a, b, bias)
    assert {name for name in launch_counts - before if name.startswith("gemm_")} == {f"gemm_{way.name}"}
    assert result.is_contiguous()
    return result


def expected_of(a, b, bias=None):
    return a.double() @ b.double() + (0 if bias is None else bias.double())


@pytest.mark.parametrize("way", CPU_WAYS[1:] + GPU_WAYS, indirect=True)
def test_random_products(way):
    # Emulation is slow, so it gets fewer and smaller cases.
    examples, longest = (25, 140) if way.is_emulated else (200, 700)
    side = st.integers(1, longest) | st.integers(1, longest // 8).map(lambda runs: 8 * runs)
    layout = st.sampled_from(list(LAYOUTS))

    @settings(max_examples=examples)
    @given(st.tuples(st.integers(1, 3), side, side, side), layout, layout, st.booleans())
    def one(sizes, a_layout, b_layout, with_bias):
        a, b, bias = operands(way, *sizes)
        arguments = LAYOUTS[a_layout](a), LAYOUTS[b_layout](b), bias if with_bias else None
        assert_within_rounding(product(way, *arguments), expected_of(*arguments), way.dtype)

    one()


@pytest.mark.parametrize("layout", ["by rows", "by columns"])
@pytest.mark.parametrize("way", GPU_WAYS, indirect=True)
def test_more_tiles_than_the_card_runs_at_once(way, layout):
    a, b, bias = operands(way, 2, 2500, 3000, 520)
    assert_within_rounding(product(way, a, LAYOUTS[layout](b), bias), expected_of(a, b, bias), way.dtype)


@pytest.mark.parametrize("way", CPU_WAYS[1:] + ONE_GPU_WAY_EACH, indirect=True)
def test_nan_and_infinity_stay_in_their_rows_and_columns(way):
    a, b, _ = operands(way, 1, 5, 9, 13)
    a[0, 1, 12], b[0, 12, 8] = torch.nan, torch.inf
    result, expected = product(way, a, b), expected_of(a, b)
    assert torch.equal(result.isnan(), expected.isnan())
    assert torch.equal(result.isinf(), expected.isinf())


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (1, 0, 3, 4), (1, 2, 0, 4), (2, 2, 3, 0)], ids=str)
@pytest.mark.parametrize("way", CPU_WAYS[-1:], indirect=True)
def test_empty_products(way, sizes):
    a, b, bias = operands(way, *sizes)
    with poisoned_allocations():
        assert torch.equal(trusted_gemm(way.name, way.device, way.dtype).product(a, b, bias), a @ b + bias)


@pytest.mark.large
@pytest.mark.parametrize(("columns", "depth"), [(4096, 16), (8, 4095)], ids=["output", "misaligned input"])
@pytest.mark.parametrize("way", ONE_GPU_WAY_EACH, indirect=True)
def test_matrices_past_2_to_the_31_and_32_elements(way, columns, depth):
    a, b, bias = operands(way, 1, 2**20 + 999, columns, depth)
    result = product(way, a, b, bias)
    for rows in (slice(2**19 - 300, 2**19 + 300), slice(2**20 - 300, None)):
        assert_within_rounding(result[:, rows], expected_of(a[:, rows], b, bias), FP16)


@pytest.mark.parametrize(
    ("name", "dtype"), [(way.values[0].name, way.values[0].dtype) for way in CPU_WAYS[1:]], ids=str
)
def test_the_real_self_test_passes_a_right_kernel(name, dtype):
    with emulating(self_test=True):
        assert trusted_gemm(name, CPU, dtype).name == name


def check_resizing(device, dtype, kernel_runs):
    side = st.integers(1, 70)

    @settings(max_examples=40)
    @given(st.tuples(st.integers(1, 3), side, side), side, side, st.booleans())
    def one(shape, rows, columns, transposed):
        matrices = torch.randint(1, 100, (shape[0], shape[1], shape[2] + 1), device=device).to(dtype)[..., 1:]
        matrices = matrices.mT if transposed else matrices
        before = launch_counts["resize"]
        with poisoned_allocations():
            result = resized(matrices, rows, columns)
        assert (launch_counts["resize"] > before) == kernel_runs
        padding = (0, columns - matrices.shape[2], 0, rows - matrices.shape[1])
        assert result.is_contiguous()
        assert torch.equal(result.float(), torch.nn.functional.pad(matrices.float(), padding))

    one()


DTYPES = pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.bfloat16, torch.float32], ids=str)


@DTYPES
def test_resizing_by_torch(dtype):
    check_resizing(CPU, dtype, kernel_runs=False)


@DTYPES
def test_resizing_emulated(dtype):
    with emulating():
        check_resizing(CPU, dtype, kernel_runs=True)


@DTYPES
@pytest.mark.gpu
def test_resizing_on_a_card(dtype):
    check_resizing(GPU, dtype, kernel_runs=True)
