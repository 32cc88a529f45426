"""`safe_gemm()`, and our own convolution and decoder, with cuBLAS healthy and broken."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F

from comfyui_tacit import conv3d, matmul, safe_gemm
from comfyui_tacit.errors import InputError, RouteError
from comfyui_tacit.kernels.conv import attention, unfolded
from comfyui_tacit.kernels.safe_gemm.primitives import opened

from support.checks import assert_same_pixels
from support.faults import failing_cublas, routes_taken
from support.models import latent_of, model_of
from support.routes import CPU, FP32, GPU
from support.torch_calls import CONVOLUTIONS, PRODUCTS, assert_right, expected_of, only_math_attention, source

CALLS = PRODUCTS | CONVOLUTIONS
# torch takes composite calls apart at different stages in these.
GRAD_MODES = pytest.mark.parametrize("grad_mode", [torch.inference_mode, torch.enable_grad])
ONES = torch.ones(4, 4)


@GRAD_MODES
@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_fails_on_its_own_is_served(name, grad_mode):
    expected = expected_of(CALLS[name])
    with failing_cublas(convolutions=True), grad_mode():
        if name != "mm with out":  # The imitated cuBLAS computes with that form.
            with pytest.raises(RuntimeError, match="CUBLAS_STATUS_NOT_SUPPORTED"):
                CALLS[name](source(CPU, FP32))
        with safe_gemm(), routes_taken() as routes:
            result = CALLS[name](source(CPU, FP32))
    assert routes == {"gather"}
    assert_right(result, expected)


@GRAD_MODES
@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
def test_on_a_healthy_machine_the_bits_are_torchs_and_a_forced_route_is_taken(device, grad_mode):
    with grad_mode(), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for name, call in CALLS.items():
            stock = call(source(device, FP32))
            with safe_gemm():
                assert torch.equal(call(source(device, FP32)), stock), name
        for name, call in PRODUCTS.items():
            with safe_gemm("padded"), routes_taken() as routes:
                result = call(source(device, FP32))
            assert routes == {"padded"}, name
            assert_right(result, expected_of(call))


def test_gradients_and_autocast_pass_through_a_composite_call():
    a = torch.ones(2, 3, 4, requires_grad=True)
    with failing_cublas(), safe_gemm(), torch.autocast("cpu", torch.bfloat16):
        result = torch.bmm(a, a.mT)
    assert result.dtype == torch.bfloat16
    result.sum().backward()
    assert (a.grad == 6).all()


@GRAD_MODES
def test_autocast_reaches_the_same_products_as_without_the_block(grad_mode):
    def mixed(r):
        return torch.einsum("ij,jk", r(5, 7), r(7, 3).bfloat16())

    with grad_mode(), torch.autocast("cpu", torch.bfloat16):
        for name, call in (PRODUCTS | {"einsum of two dtypes": mixed}).items():
            stock = call(source(CPU, FP32))
            with safe_gemm("torch"):
                result = call(source(CPU, FP32))
            assert result.dtype == stock.dtype, name
            if name == "masked attention" and torch.__version__ < "2.3":
                # There torch itself rounds this call differently under any dispatch mode.
                assert_right(result, stock.double(), stock.dtype)
            else:
                assert torch.equal(result, stock), name


@GRAD_MODES
@pytest.mark.parametrize("product", [torch.matmul, torch.linalg.matmul, F.linear])
def test_a_product_with_out_is_routed(product, grad_mode):
    with grad_mode(), safe_gemm("padded"), routes_taken() as routes:
        out = torch.empty(0)
        assert product(ONES, ONES, out=out) is out
    assert routes == {"padded"}
    assert torch.equal(out, 4 * ONES)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_tensors_are_left_to_torch():
    nested = torch.nested.nested_tensor([ONES, ONES[:2, :2]])
    with safe_gemm():
        result = torch.matmul(nested, nested)
    assert [part.unique().item() for part in result.unbind()] == [4, 2]


def test_an_alpha_of_zero_leaves_the_addend():
    with failing_cublas(), safe_gemm():
        assert torch.equal(torch.addmm(ONES[0], ONES * torch.inf, ONES * torch.nan, beta=2, alpha=0), 2 * ONES)


def test_a_tiny_alpha_does_not_underflow_fp16():
    a, b = (ONES * 1e-3).half(), (ONES * 1e4).half()
    with failing_cublas(), safe_gemm():
        result = torch.addmm(a, a, b, beta=0, alpha=1e-5)
    assert_right(result, 1e-5 * a.double() @ b.double(), torch.float16)


def test_another_librarys_operation_of_the_same_name_is_left_alone():
    library = torch.library.Library("tacit_tests", "DEF")
    library.define("linear_(Tensor(a!) x, Tensor weight) -> Tensor(a!)")
    library.impl("linear_", torch.Tensor.add_, "CPU")
    assert torch.equal(opened(torch.ops.tacit_tests.linear_, (ONES.clone(), ONES), {}), 2 * ONES)


def test_a_tensor_subclass_is_served_and_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    with failing_cublas(), safe_gemm():
        result = F.linear(ONES, ONES.as_subclass(Tagged))
    assert type(result) is Tagged
    assert (result == 4).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.bmm(torch.ones(1, 2, 3), torch.ones(2, 3, 2)),
        lambda: torch.mm(ONES[None], ONES),
        lambda: torch.addmm(torch.ones(3), ONES, ONES),
        lambda: torch.mm(ONES, ONES, out=ONES.int()),
        lambda: torch.ones(1, 4).addmm_(ONES, ONES),
        lambda: F.conv2d(torch.ones(1, 3, 4, 4), torch.ones(2, 2, 1, 1)),
    ],
)
def test_a_wrong_call_gets_torchs_own_error(call):
    with pytest.raises(RuntimeError) as expected:
        call()
    with safe_gemm("padded"), pytest.raises(RuntimeError) as raised:
        call()
    assert str(raised.value) == str(expected.value)


def test_blocks_nest_and_end_and_leave_other_threads_alone():
    def fails():
        try:
            ONES @ ONES
        except (RuntimeError, RouteError):
            return True
        return False

    with failing_cublas():
        with contextlib.suppress(KeyError), safe_gemm():
            with safe_gemm("torch"):
                assert fails()
            assert not fails()
            with pytest.raises(RouteError):
                matmul(ONES, ONES, route="torch")
            elsewhere = []
            thread = threading.Thread(target=lambda: elsewhere.append(fails()))
            thread.start()
            thread.join()
            assert elsewhere == [True]
            raise KeyError
        assert fails()
    with pytest.raises(InputError, match="There is no route 'fast'"):
        safe_gemm("fast")


@pytest.mark.skipif(not hasattr(F, "scaled_mm"), reason="needs a torch with both forms of the fp8 product")
def test_torchs_fp8_and_int8_products_are_served():
    a, b, one = torch.ones(3, 72), torch.ones(72, 9), torch.tensor(1.0)
    fp8 = (a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn))
    whole = F.ScalingType.TensorWise
    with failing_cublas(), safe_gemm():
        assert (torch._int_mm(a.to(torch.int8), b.to(torch.int8)) == 72).all()
        assert (torch._scaled_mm(*fp8, one, 2 * one, one.expand(9), out_dtype=FP32) == 145).all()
        assert (F.scaled_mm(*fp8, one, whole, 2 * one, whole, output_dtype=FP32) == 144).all()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_our_conv3d_survives_and_unfolds_in_bounded_pieces(monkeypatch, layout):
    monkeypatch.setattr(unfolded, "_MAX_UNFOLDED_ELEMENTS", 500)
    sizes, linear = [], unfolded.linear
    monkeypatch.setattr(unfolded, "linear", lambda rows, *rest: sizes.append(rows.numel()) or linear(rows, *rest))
    r = source(CPU, FP32)
    x, weight, bias = r(2, 3, 3, 7, 9).contiguous(memory_format=layout), r(5, 3, 2, 3, 3), r(5)
    expected = F.conv3d(x.double(), weight.double(), bias.double(), (1, 2, 1), 1, (1, 1, 2))
    with failing_cublas(convolutions=True):
        result = conv3d(x, weight, bias, (1, 2, 1), 1, (1, 1, 2))
    assert_right(result, expected)
    assert result.is_contiguous(memory_format=layout)
    assert 250 < max(sizes) <= 500


def test_our_decoder_survives(monkeypatch, weights):
    monkeypatch.setattr(attention, "_without_cudnn", only_math_attention)
    latent = latent_of(2, 3, 2)
    expected = model_of(weights).decode(latent)
    with failing_cublas(convolutions=True) as refused:
        assert_same_pixels(model_of(weights).decode(latent), expected)
    assert {"_convolution", "bmm"} <= {call.name for call in refused}
