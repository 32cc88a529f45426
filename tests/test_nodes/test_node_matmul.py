"""TacitMatmul."""

import pytest
import torch

from comfyui_tacit import NODE_CLASS_MAPPINGS
from comfyui_tacit.errors import InputError

from support.checks import assert_within_rounding
from support.faults import failing_cublas
from support.node_calls import outputs_of, widget_defaults
from support.routes import CPU, FP16, FP32
from support.torch_calls import source

pytestmark = pytest.mark.usefixtures("comfyui")
Node = NODE_CLASS_MAPPINGS["TacitMatmul"]
r = source(CPU, FP32)
A, B, BIAS = r(2, 5, 7), r(7, 9), r(9)


def test_the_widgets_and_their_order():
    assert list(widget_defaults(Node).items()) == [("transpose_b", False), ("route", "auto")]


@pytest.mark.parametrize("b", [B, B.expand(2, -1, -1)], ids=["a matrix", "a batch"])
@pytest.mark.parametrize(("route", "taken", "padding"), [("auto", "torch", "none"), ("padded", "padded", "N 9 -> 12")])
def test_it_multiplies_in_the_dtype_of_a_and_reports(b, route, taken, padding):
    result, report = outputs_of(Node, a=A, b=b.mT.double(), bias=BIAS.double(), transpose_b=True, route=route)
    assert result.dtype == FP32
    assert_within_rounding(result, A.double() @ B.double() + BIAS, FP32)
    assert all(words in report for words in ("-> 2x5x9 fp32", f"route: {taken} on", f"padding: {padding}", " ms, "))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the fault is injected on the CPU")
def test_the_report_says_why_it_left_cublas():
    with failing_cublas():
        result, report = outputs_of(Node, a=A, b=B)
    assert_within_rounding(result, A.double() @ B.double(), FP32)
    assert "route: gather on cpu, because torch fails with CUBLAS_STATUS_NOT_SUPPORTED" in report


@pytest.mark.gpu("sm80")
def test_a_large_odd_product_is_padded():
    a = torch.ones(4096, 4095, dtype=FP16)
    result, report = outputs_of(Node, a=a, b=a / 4096, transpose_b=True)
    assert "route: padded on cuda:0, because padding pays\npadding: K 4095 -> 4096" in report
    assert (result.float() - 1).abs().max() < 2e-3


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"b": B.T}, "Cannot multiply 2x5x7 fp32 by 9x7 fp32.*transpose_b"),
        ({"bias": BIAS[:4]}, "one value for each of 9 columns"),
        ({"a": A.long()}, "a is 2x5x7 int64"),
        ({"b": {"samples": B}}, "b is a dict"),
    ],
)
def test_bad_input_is_explained(inputs, words):
    with pytest.raises(InputError, match=words):
        outputs_of(Node, **{"a": A, "b": B} | inputs)
