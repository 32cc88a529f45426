"""Each step of the router, reached by injecting the fault that leads to it; and the rule for padding."""

import pytest
import torch
import torch.nn.functional as F

from comfyui_tacit import TacitError, linear, matmul
from comfyui_tacit.errors import RouteError
from comfyui_tacit.kernels.gemm import operations, padding
from comfyui_tacit.kernels.gemm.failures import failed
from comfyui_tacit.kernels.gemm.operations import matmul_with_report
from comfyui_tacit.kernels.gemm.product import product_of
from comfyui_tacit.kernels.runtime import launch
from comfyui_tacit.kernels.runtime.card import Card

from support.checks import assert_within_rounding, tacit_warnings
from support.emulator import RTX_4090, emulating
from support.faults import failing_cublas, routes_taken
from support.routes import BF16, CPU, FP16, FP32
from support.torch_calls import source


def route_of_linear(dtype=FP32, columns=16, depth=24, with_bias=True):
    """None where the call went straight to torch."""
    r = source(CPU, dtype)
    x, weight, bias = r(1, 7, depth), r(columns, depth), r(columns) if with_bias else None
    with routes_taken() as routes:
        result = linear(x, weight, bias)
    expected = x.double() @ weight.double().T + (bias.double() if with_bias else 0)
    assert_within_rounding(result, expected, dtype, roundings=2)
    assert len(routes) <= 1
    return next(iter(routes), None)


def is_misaligned(call):
    return any(operand.shape[-1] % 4 for operand in call.operands)


def test_a_healthy_product_is_torchs_own_and_says_nothing(caplog):
    assert route_of_linear() is route_of_linear(columns=9) is None
    assert not tacit_warnings(caplog)


def test_a_cublas_that_refuses_odd_sizes_gets_them_padded_and_keeps_the_rest(caplog):
    with failing_cublas(is_misaligned):
        assert route_of_linear(columns=9, depth=7) == "padded"
        assert route_of_linear() == "torch"
        _, report = matmul_with_report(torch.ones(5, 7), torch.ones(7, 9))
    assert report == ("padded", "torch fails with CUBLAS_STATUS_NOT_SUPPORTED", "N 9 -> 12, K 7 -> 8")
    assert len(tacit_warnings(caplog)) == 1


@pytest.mark.parametrize(
    "message",
    [
        "Attempting to use hipBLASLt on a unsupported architecture!",
        "Attempting to use hipBLASLt on an unsupported architecture!",
        "HIP error: invalid device function",
    ],
)
def test_rocms_errors_without_a_status_are_rerouted_too(message):
    with failing_cublas(lambda call: call.name == "addmm", message):
        assert route_of_linear() == "unfused"


def test_where_only_cublaslt_fails_the_bias_is_added_afterwards():
    with failing_cublas(lambda call: call.name == "addmm"):
        assert route_of_linear() == "unfused"
        assert route_of_linear(with_bias=False) == "torch"


def test_where_only_16_bits_fail_they_take_tensor_cores_and_fp32_keeps_cublas():
    with emulating(), failing_cublas(lambda call: call.dtype != FP32):
        assert route_of_linear(BF16) == "sm80"
        assert route_of_linear(FP32) == "torch"


def test_a_failure_is_said_once_and_never_tried_again(caplog):
    with emulating(), failing_cublas() as refused:
        assert route_of_linear() == route_of_linear(with_bias=False) == route_of_linear(columns=9) == "simt"
        refused.clear()
        assert route_of_linear(depth=32) == route_of_linear(with_bias=False) == route_of_linear(columns=7) == "simt"
        assert not refused
    [warning] = tacit_warnings(caplog)
    assert all(words in warning for words in ("fp32 products on cpu", "route simt", "CUBLAS_STATUS_NOT_SUPPORTED"))


def test_zluda_takes_simt_even_in_16_bits():
    with emulating(Card("AMD Radeon RX 7900 XT [ZLUDA]", (8, 8), 42)), failing_cublas():
        assert route_of_linear(FP16) == "simt"


def test_where_our_kernels_cannot_load_cublas_serves_and_without_either_the_last_route_does(monkeypatch, caplog):
    def no_cupy(variants):
        raise RouteError("CuPy is not installed. Run install.py")

    with emulating(), monkeypatch.context() as patch:
        patch.setattr(launch, "compile_all", no_cupy)
        assert route_of_linear(BF16) is None
        with failing_cublas():
            assert route_of_linear(BF16) == "gather"
    [warning] = tacit_warnings(caplog)
    assert warning.count("CuPy is not installed. Run install.py") == 1


def test_gradients_go_around_cublas_too():
    a, b = torch.ones(2, 3, requires_grad=True), torch.ones(3, 4, requires_grad=True)
    with failing_cublas():
        matmul(a, b).sum().backward()
    assert (a.grad == 4).all()
    assert (b.grad == 2).all()


@pytest.mark.parametrize("route", ["torch", "padded"])
def test_a_forced_route_does_not_step_down(route):
    with failing_cublas(), pytest.raises(RouteError, match=f"Route {route} cannot run: torch fails with CUBLAS_STATUS"):
        matmul(torch.ones(2, 3), torch.ones(3, 2), route=route)


ALLOC_FAILED = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


def test_when_cublas_cannot_allocate_the_cache_is_freed_and_it_tries_again(monkeypatch, caplog):
    freed = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    with failing_cublas(lambda call: not freed, ALLOC_FAILED):
        assert route_of_linear() == "torch"
    assert freed == [True]
    assert not tacit_warnings(caplog)


def test_a_card_that_stays_full_is_not_held_against_cublas():
    with failing_cublas(message=ALLOC_FAILED):
        assert route_of_linear() == "gather"
        assert not failed


def test_out_of_memory_stays_torchs_own_error():
    def run_out(call):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")

    with failing_cublas(run_out):
        for route in ("auto", "torch", "padded"):
            with pytest.raises(torch.cuda.OutOfMemoryError, match="Tried to allocate"):
                matmul(torch.ones(2, 3), torch.ones(3, 2), route=route)
        assert not failed


@pytest.mark.parametrize(
    "words", ["an illegal memory access was encountered", "the launch timed out and was terminated"]
)
@pytest.mark.parametrize("route", ["auto", "padded"])
def test_a_dead_context_is_not_retried(words, route):
    with (
        failing_cublas(message=f"CUDA error: {words}") as refused,
        pytest.raises(TacitError, match=f"{words}.*Restart"),
    ):
        matmul(torch.ones(2, 3), torch.ones(3, 2), route=route)
    assert len(refused) == 1


@pytest.fixture
def tensor_cores(monkeypatch):
    monkeypatch.setattr(padding, "card_of", lambda device: RTX_4090)


def pays(rows, columns, depth, dtype=FP16, offset=0):
    x = torch.empty(rows * depth + offset, dtype=dtype)[offset:].view(rows, depth)
    weight = torch.empty(columns, depth, dtype=dtype)
    product = product_of(x, weight.T)
    verdict = padding.padding_pays(product, padding.alignment_of(product))
    assert not (verdict and any(padding.plainly_needs_no_padding(x, b) for b in (weight, weight.T)))
    return verdict


@pytest.mark.usefixtures("tensor_cores")
def test_padding_pays_only_for_large_misaligned_products_on_tensor_cores(monkeypatch):
    large = [(4096, 4095, 4096), (4096, 4096, 4095), (4097, 4097, 4097), (8192, 50257, 768), (32760, 1536, 1537)]
    assert all(pays(*shape) for shape in [*large, (4096, 4100, 4100)])
    assert pays(4096, 4096, 4096, offset=1)
    aligned_or_small = [(4096, 4096, 4096), (4097, 4096, 4096), (4096, 36, 512), (4096, 9, 512), (1, 3073, 3073)]
    assert not any(pays(*shape) for shape in aligned_or_small)
    assert not pays(2**19, 4095, 16), "cropping would take longer than multiplying"
    assert not pays(4096, 4095, 4096, FP32)
    monkeypatch.setattr(padding, "card_of", lambda device: Card("NVIDIA GeForce GTX 1080", (6, 1), 20))
    assert not pays(4096, 4095, 4096)


@pytest.fixture
def everything_is_large(monkeypatch, tensor_cores):
    monkeypatch.setattr(operations, "_LEAST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(padding, "LEAST_FLOPS", 0)
    monkeypatch.setattr(padding, "_LEAST_FLOPS_PER_BYTE_ODD", 0)


@pytest.mark.usefixtures("everything_is_large")
def test_where_padding_pays_it_comes_first_and_cublas_sees_only_aligned_operands(caplog):
    with emulating(), failing_cublas(is_misaligned) as refused:
        resizes = launch.launch_counts["resize"]
        assert route_of_linear(BF16, columns=9, depth=13) == "padded"
        assert launch.launch_counts["resize"] > resizes
    assert not refused
    assert not tacit_warnings(caplog)
    x, weight = source(CPU, BF16)(2, 8, 16)
    assert torch.equal(linear(x, weight), F.linear(x, weight))


@pytest.mark.usefixtures("everything_is_large")
def test_without_room_for_padded_copies_the_product_runs_unpadded(monkeypatch):
    def run_out(*args):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(padding, "resized", run_out)
    assert route_of_linear(BF16, columns=9) == "torch"
