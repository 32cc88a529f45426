"""matmul, linear, scaled_mm and int_mm against float64, on every route."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tacit import int_mm, linear, matmul, scaled_mm
from comfyui_tacit.errors import InputError, UnsuitedRouteError
from comfyui_tacit.kernels.gemm import gather, router
from comfyui_tacit.kernels.gemm.routes import GEMM_ROUTES, trusted_gemm
from comfyui_tacit.kernels.safe_gemm import quantised

from support.checks import assert_within_rounding, poisoned_allocations
from support.emulator import emulating
from support.faults import failing_cublas, forget_failures, routes_taken
from support.routes import BF16, CPU, FP16, FP32, GPU
from support.torch_calls import source

FP8 = getattr(torch, "float8_e4m3fn", None)
needs_fp8 = pytest.mark.skipif(FP8 is None, reason="needs a torch with fp8")
ON_GPU = pytest.param(GPU, id="cuda", marks=pytest.mark.gpu)
DEVICES = [pytest.param(CPU, id="cpu"), ON_GPU]
CPU_ROUTES = [
    *[("torch", FP32), ("padded", FP32), ("unfused", FP32), ("gather", FP32), ("gather", FP16)],
    *[("sm80", BF16), ("sm75", FP16), ("simt", FP32)],
]
GPU_ROUTES = [
    *((name, dtype) for name, route in GEMM_ROUTES.items() for dtype in route.dtypes),
    *((name, dtype) for name in ("torch", "padded", "unfused", "gather") for dtype in (FP32, FP16, BF16)),
]


def case(device, name, dtype):
    marks = [pytest.mark.gpu(name)] if device == GPU else []
    return pytest.param(device, name, dtype, id=f"{name}-{str(dtype)[6:]}-{device.type}", marks=marks)


EVERY_ROUTE = pytest.mark.parametrize(
    ("device", "name", "dtype"),
    [*(case(CPU, *pair) for pair in CPU_ROUTES), *(case(GPU, *pair) for pair in GPU_ROUTES)],
)


@pytest.fixture(autouse=True)
def _forget_failures():
    yield
    forget_failures()


@contextlib.contextmanager
def taking(name, device, dtype):
    """Yields the options that lead to route `name`. Two of the routes cannot be forced by name."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if name in GEMM_ROUTES:
            if device == CPU:
                stack.enter_context(emulating())
            trusted_gemm(name, device, dtype)
        patch.setattr(router, "GEMM_ROUTE_NAMES", (*router.GEMM_ROUTE_NAMES, "unfused", "gather"))
        yield {"route": name}


def inside_nan(tensor, margin):
    wider = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + 2 * margin), torch.nan)
    return wider[..., margin : margin + tensor.shape[-1]].copy_(tensor)


def transposed(layout):
    return lambda tensor: layout(tensor.mT.contiguous()).mT if tensor.ndim > 1 else tensor


LAYOUTS = st.sampled_from(
    [
        lambda tensor: tensor,
        transposed(lambda tensor: tensor),
        lambda tensor: inside_nan(tensor, 8),
        lambda tensor: inside_nan(tensor, 1),
        transposed(lambda tensor: inside_nan(tensor, 3)),
        lambda tensor: tensor.repeat_interleave(2, dim=-1)[..., ::2],
    ]
)
BATCHES = st.sampled_from(
    [((), ()), ((3,), ()), ((), (2,)), ((2,), (2,)), ((1,), (3,)), ((2, 1), (3,)), ((2,), (1, 1))]
)


def sides(longest):
    return st.integers(1, longest) | st.integers(1, longest // 8).map(lambda runs: 8 * runs)


def check(name, dtype, run, expected):
    with poisoned_allocations(), routes_taken() as routes:
        result = run()
    assert routes == {name}
    assert result.dtype == dtype
    assert result.is_contiguous() or name == "torch"
    # cuBLAS may sum 16-bit parts of K in 16 bits, and a bias may be added to a rounded product.
    assert_within_rounding(result, expected, dtype, roundings=1 if name in (*GEMM_ROUTES, "gather") else 3)


def operand(r, *shape):
    """With a mean, so that even a result of one element does not cancel to nothing."""
    return r(*shape) + 3 if len(shape) == 1 or 1 in shape[-2:] else r(*shape)


@EVERY_ROUTE
def test_random_products(device, name, dtype):
    examples, side = (60, sides(300)) if device == GPU else (12 if name in GEMM_ROUTES else 40, sides(40))

    @settings(max_examples=examples)
    @given(BATCHES, side, side, side, LAYOUTS, LAYOUTS, st.sampled_from(["", "", "", "a", "b", "ab"]))
    def by_matmul(batches, rows, columns, depth, layout_of_a, layout_of_b, vectors):
        r = source(device, dtype)
        a = layout_of_a(operand(r, depth) if "a" in vectors else operand(r, *batches[0], rows, depth))
        b = layout_of_b(operand(r, depth) if "b" in vectors else operand(r, *batches[1], depth, columns))
        check(name, dtype, lambda: matmul(a, b, **options), a.double() @ b.double())

    @settings(max_examples=examples)
    @given(st.sampled_from([(), (1,), (2, 3)]), side, side, side, LAYOUTS, LAYOUTS, LAYOUTS)
    def by_linear(batch, rows, columns, depth, layout_of_x, layout_of_weight, layout_of_bias):
        r = source(device, dtype)
        x, weight = layout_of_x(operand(r, *batch, rows, depth)), layout_of_weight(operand(r, columns, depth))
        bias = layout_of_bias(operand(r, columns))
        expected = F.linear(x.double(), weight.double(), bias.double())
        check(name, dtype, lambda: linear(x, weight, bias, **options), expected)

    with taking(name, device, dtype) as options:
        by_matmul()
        by_linear()


@EVERY_ROUTE
def test_edge_cases_are_as_torchs(device, name, dtype):
    r = source(device, dtype)
    with taking(name, device, dtype) as options:
        for rows, columns, depth in [(0, 5, 7), (3, 0, 7), (3, 5, 0)] if (device, dtype) != (CPU, FP16) else []:
            x, weight, bias = r(rows, depth), r(columns, depth), r(columns)
            assert torch.equal(linear(x, weight, bias, **options), bias.expand(rows, columns))

        x, weight = r(5, 13).abs() + 1, r(9, 13).abs() + 1
        x[1, 12], x[2, 0], weight[8, 12] = torch.nan, torch.inf, torch.inf
        result, expected = linear(x, weight, **options), x.double() @ weight.double().T
        assert torch.equal(result.isnan(), expected.isnan())
        assert torch.equal(result.isinf(), expected.isinf())

        leaves = [r(*shape).requires_grad_() for shape in ((2, 5, 7), (3, 7), (3,))]
        exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
        if (device, dtype) != (CPU, FP16):  # An old torch has no fp16 products on a CPU.
            linear(*leaves, **options).mul_(2).square().sum().backward()
            F.linear(*exact).mul(2).square().sum().backward()
            for leaf, reference in zip(leaves, exact, strict=True):
                assert_within_rounding(leaf.grad, reference.grad, dtype, roundings=4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["auto", *GEMM_ROUTES, "padded"])
@pytest.mark.parametrize("columns", [72, 36, 18, 9])
def test_the_narrow_layers_that_other_kernels_refuse(name, columns):
    if name == "sm90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    r = source(GPU, FP16)
    x, weight = r(4096 * 512 + 1)[1:].view(4096, 512), r(columns, 512)
    assert_within_rounding(linear(x, weight, route=name), x.double() @ weight.double().T, FP16, roundings=3)


@pytest.mark.gpu("sm80")
@pytest.mark.parametrize("shape", [(4096, 4095, 4096), (4097, 4097, 4097), (32760, 1536, 1537)])
def test_auto_pads_a_large_odd_product(shape):
    x, weight, bias = (torch.randn(size, device=GPU, dtype=FP16) for size in (shape[::2], shape[1:], shape[1]))
    check("padded", FP16, lambda: linear(x, weight, bias), F.linear(x.double(), weight.double(), bias.double()))


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_decides_the_dtype_on_a_route_of_our_own(device):
    r = source(device, FP32)
    x, weight, bias = r(5, 7), r(3, 7), r(3)
    with taking("gather", device, BF16) as options, torch.autocast(device.type, BF16):
        result = linear(x, weight, bias, **options)
    assert result.dtype == BF16
    assert_within_rounding(result, F.linear(*(tensor.to(BF16).double() for tensor in (x, weight, bias))), BF16)


def test_the_last_route_works_in_blocks_of_bounded_size(monkeypatch):
    monkeypatch.setattr(gather, "_MAX_SIDE", 8)
    monkeypatch.setattr(gather, "_MAX_BLOCK_ELEMENTS", 128)
    sizes, block_product = [], gather._block_product
    monkeypatch.setattr(
        gather, "_block_product", lambda a, b: sizes.extend((a.numel(), b.numel())) or block_product(a, b)
    )
    r = source(CPU, FP32)
    for items, rows, columns, depth in [(2, 37, 19, 21), (9, 3, 7, 5)]:
        a, b, bias = r(items, rows, depth), r(items, depth, columns), r(columns)
        assert_within_rounding(gather.gathered_product(a, b, bias), a.double() @ b.double() + bias, FP32)
    assert max(sizes) == 128


@pytest.mark.parametrize("route", ["auto", "padded", "simt"])
@pytest.mark.parametrize(
    "operands",
    [
        (torch.ones(2, 3), torch.ones(4, 5)),
        (torch.ones(2, 2, 3), torch.ones(3, 3, 3)),
        (torch.ones(2, 3), torch.ones(3, 3).double()),
        (torch.ones(()), torch.ones(())),
    ],
    ids=["depth", "batch", "dtype", "scalars"],
)
def test_a_wrong_call_gets_torchs_own_error(route, operands):
    for ours, torchs in ((matmul, torch.matmul), (linear, F.linear)):
        with pytest.raises(RuntimeError) as expected:
            torchs(*operands)
        with pytest.raises(RuntimeError) as raised:
            ours(*operands, route=route)
        assert str(raised.value) == str(expected.value)


def test_other_bad_input_is_explained():
    ones = torch.ones(2, 2)
    for call, words in [
        (lambda: matmul(ones, ones, route="cublas"), "Choose one of: auto, sm90, sm80, sm75, simt, torch, padded"),
        (lambda: matmul([[1.0]], ones), "a must be a torch tensor, not a list"),
        (lambda: linear(ones, ones, 1.0), "bias must be a torch tensor, not a float"),
        (lambda: int_mm(ones, ones), "int8 matrices, not torch.float32"),
        (lambda: scaled_mm(ones, ones, ones, ones), "fp8 matrices, not torch.float32"),
        (lambda: scaled_mm(ones, ones, 1.0, ones), "scale_a must be a torch tensor"),
    ]:
        with pytest.raises(InputError, match=words):
            call()
    with pytest.raises(UnsuitedRouteError, match="Route sm90 cannot run: it needs an NVIDIA card"):
        matmul(ones, ones, route="sm90")
    with pytest.raises(UnsuitedRouteError, match="floating-point tensors only"):
        matmul(ones.long(), ones.long(), route="padded")
    assert torch.equal(matmul(ones.long(), ones.long()), 2 * ones.long())


def skip_unless_torch_multiplies_fp8(device):
    if FP8 is None or not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm", device.type.upper()):
        pytest.skip(f"needs a torch with fp8 products on {device.type}")


def without(monkeypatch, name):
    def refuse(*args, **kwargs):
        raise RuntimeError("it is only supported on CUDA devices with compute capability >= 9.0 or 8.9")

    monkeypatch.setattr(torch, name, refuse, raising=False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("supported", [True, False], ids=["by torch", "in fp32"])
def test_int8_is_exact(monkeypatch, device, supported):
    if not supported:
        without(monkeypatch, "_int_mm")
    elif not hasattr(torch, "_int_mm"):
        pytest.skip("needs a torch with int8 products")
    elif device == CPU and torch.__version__ < "2.6":
        supported = False  # Its product can overflow, so it must be left unused.

    def check_exact(a, b):
        with poisoned_allocations(), routes_taken() as routes, torch.autocast(device.type, BF16):
            result = int_mm(a, b)
        assert ("dequantised" in routes) != supported, routes
        assert result.dtype == torch.int32
        assert result.is_contiguous()
        assert torch.equal(result.double(), a.double() @ b.double())

    @settings(max_examples=40)
    @given(sides(70), sides(70), sides(70), st.booleans(), st.booleans(), st.integers(0, 1))
    def at_random(rows, columns, depth, a_by_columns, b_by_columns, offset):
        def matrix(height, width, by_columns):
            values = torch.randint(-128, 128, (height * width + offset,), generator=generator, dtype=torch.int8)
            flat = values.to(device)[offset:]
            return flat.view(width, height).T if by_columns else flat.view(height, width)

        generator = torch.Generator().manual_seed(0)
        check_exact(matrix(rows, depth, a_by_columns), matrix(depth, columns, b_by_columns))

    at_random()
    # The last has odd sums far beyond 2^24.
    for rows, columns, depth in [(1, 16, 32), (32, 9, 32), (33, 40, 24), (17, 8, 5001)]:
        check_exact(*(torch.full(s, 127, dtype=torch.int8, device=device) for s in ((rows, depth), (depth, columns))))
    empty = torch.ones(3, 0, dtype=torch.int8, device=device)
    assert torch.equal(int_mm(empty, empty.T).cpu(), torch.zeros(3, 3, dtype=torch.int32))


@needs_fp8
@pytest.mark.parametrize("device", [DEVICES[0], pytest.param(GPU, id="cuda", marks=pytest.mark.gpu("sm90"))])
@pytest.mark.parametrize("supported", [True, False], ids=["by torch", "dequantised"])
def test_fp8_takes_any_shape_layout_and_scale(monkeypatch, device, supported):
    if not supported:
        without(monkeypatch, "_scaled_mm")
    else:
        skip_unless_torch_multiplies_fp8(device)
    side = st.sampled_from([72, 16, 64]) | st.integers(2, 90)

    @settings(max_examples=40)
    @given(side, side, side, *[st.booleans()] * 4, st.sampled_from([BF16, BF16, FP16, FP32]))
    def at_random(rows, columns, depth, b_by_columns, by_row, by_column, with_bias, dtype):
        r = source(device, FP32)
        a, b = (
            (50 * r(rows, depth)).to(FP8),
            (50 * (r(columns, depth).T if b_by_columns else r(depth, columns))).to(FP8),
        )
        scale_a = (r(rows, 1) if by_row else r(1, 1)[0, 0]).abs() / 90 + 0.02
        scale_b = (r(1, columns) if by_column else r(1, 1)[0, 0]).abs() / 90 + 0.02
        bias = r(columns).to(dtype) if with_bias else None
        with poisoned_allocations(), routes_taken() as routes:
            result = scaled_mm(a, b, scale_a, scale_b, bias, dtype)
        # What else torch serves depends on its version.
        if not supported or not (by_row or by_column or dtype == FP32):
            assert ("dequantised" in routes) != supported, routes
        expected = (a.float().double() * scale_a) @ (b.float().double() * scale_b) + (0 if bias is None else bias)
        assert result.dtype == dtype
        assert result.is_contiguous()
        # fp8 tensor cores sum with about the precision of fp16.
        assert_within_rounding(result, expected, FP16 if dtype == FP32 else dtype, roundings=2)

    at_random()


@needs_fp8
def test_fp8_is_padded_to_what_cublas_takes_and_defaults_to_an_fp8_result(monkeypatch):
    seen, torch_scaled_mm = [], quantised._torch_scaled_mm
    monkeypatch.setattr(quantised, "_torch_scaled_mm", lambda *args: seen.append(args) or torch_scaled_mm(*args))
    a, b, one = torch.ones(5, 72).to(FP8), torch.ones(72, 9).to(FP8), torch.tensor(1.0)
    scaled_mm(a, b, torch.ones(5, 1), one, torch.ones(9, dtype=BF16), BF16)
    [(padded_a, padded_b, *rest, _)] = seen
    assert (padded_a.shape, padded_a.stride(), padded_b.shape, padded_b.stride()) == (
        (5, 80),
        (80, 1),
        (80, 16),
        (1, 80),
    )
    assert [tensor.shape for tensor in rest] == [(5, 1), (1, 16), (16,)]
    with failing_cublas():
        saturated = scaled_mm(a, b, 100 * one, one)
    assert saturated.dtype == FP8
    assert (saturated.float() == 448).all()


def test_fp8_matrices_that_do_not_fit_get_torchs_own_error():
    skip_unless_torch_multiplies_fp8(CPU)
    a, one = torch.ones(5, 72).to(FP8), torch.tensor(1.0)
    with pytest.raises((RuntimeError, ValueError), match="cannot be multiplied"):
        scaled_mm(a, a, one, one)
