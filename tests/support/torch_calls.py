"""Every way of reaching a matrix product that `safe_gemm()` covers, as functions of a source of operands."""

import torch
import torch.nn.functional as F

from .checks import assert_within_rounding


def only_math_attention():
    try:
        from torch.nn.attention import SDPBackend, sdpa_kernel
    except ImportError:  # Before 2.3, these flags choose the CPU's kernel too.
        return torch.backends.cuda.sdp_kernel(enable_flash=False, enable_mem_efficient=False)
    return sdpa_kernel(SDPBackend.MATH)


def _math_attention(*operands, **options):
    with only_math_attention():
        return F.scaled_dot_product_attention(*operands, **options)


def _multi_head_attention(r):
    x = r(5, 2, 8)
    weights = (r(24, 8) / 4, r(24), None, None, False, 0.0, r(8, 8), r(8))
    return F.multi_head_attention_forward(x, x, x, 8, 2, *weights, training=False)[0]


def _into(r):
    out = r(5, 3)
    assert torch.mm(r(5, 7), r(7, 3), out=out) is out
    return out


PRODUCTS = {
    "linear": lambda r: F.linear(r(2, 5, 7), r(3, 7), r(3)),
    "linear by keyword": lambda r: F.linear(input=r(5, 7), weight=r(3, 7), bias=r(3)),
    "@": lambda r: r(2, 1, 5, 7) @ r(3, 7, 4),
    "matmul": lambda r: torch.matmul(r(7), r(2, 7, 3)),
    "mm": lambda r: r(5, 7).mm(r(7, 3)),
    "mm with out": _into,
    "addmm": lambda r: torch.addmm(r(5, 1), r(5, 7), r(7, 3), beta=0.5, alpha=2),
    "addmm_": lambda r: r(5, 3).addmm_(r(5, 7), r(7, 3)),
    "bmm": lambda r: torch.bmm(r(2, 5, 7), r(2, 7, 3)),
    "baddbmm": lambda r: torch.baddbmm(r(3), r(2, 5, 7), r(2, 7, 3), alpha=0.25),
    "baddbmm ignoring NaN": lambda r: torch.baddbmm(r(1, 1, 1) * torch.nan, r(2, 5, 7), r(2, 7, 3), beta=0),
    "mv": lambda r: r(5, 7).mv(r(7)),
    "addmv": lambda r: torch.addmv(r(5), r(5, 7), r(7)),
    "dot": lambda r: r(7).abs().dot(r(7).abs()),
    "einsum": lambda r: torch.einsum("b i d, b j d -> b i j", r(2, 5, 7), r(2, 3, 7)),
    "einsum with an ellipsis": lambda r: torch.einsum("...ik,kjl->l...ij", r(2, 3, 5, 7), r(7, 4, 2)),
    "tensordot": lambda r: torch.tensordot(r(3, 4, 5), r(4, 5, 2)),
    "attention": lambda r: _math_attention(r(1, 2, 5, 8), r(1, 2, 5, 8), r(1, 2, 5, 8), is_causal=True),
    "masked attention": lambda r: _math_attention(r(1, 2, 5, 8), r(1, 2, 6, 8), r(1, 2, 6, 8), attn_mask=r(5, 6)),
    "multi-head attention": _multi_head_attention,
}
if torch.__version__ < "2.1":  # With beta=0, its own CPU baddbmm lets NaN in from uninitialised memory.
    del PRODUCTS["baddbmm ignoring NaN"]
CONVOLUTIONS = {
    "conv1d": lambda r: F.conv1d(r(2, 4, 19), r(6, 2, 3), r(6), stride=2, padding=1, dilation=2, groups=2),
    "conv2d": lambda r: F.conv2d(r(2, 3, 9, 11), r(5, 3, 3, 3), r(5), stride=(1, 2), padding=1),
    "conv2d, same, no batch": lambda r: F.conv2d(r(3, 9, 11), r(5, 3, 3, 1), padding="same"),
    "conv3d": lambda r: F.conv3d(r(1, 3, 4, 6, 5), r(4, 3, 2, 3, 3), r(4), padding=(0, 1, 2)),
    "conv_transpose1d": lambda r: F.conv_transpose1d(r(2, 4, 9), r(4, 3, 4), r(3), stride=2, padding=4),
    "conv_transpose2d": lambda r: F.conv_transpose2d(r(1, 4, 5, 6), r(4, 3, 3, 2), r(6), (2, 3), 1, (1, 2), 2, (2, 1)),
}


def source(device, dtype, rounded_to=None):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(rounded_to or dtype).to(device, dtype)


def expected_of(call, dtype=torch.float32):
    return call(source("cpu", torch.float64, rounded_to=dtype))


def assert_right(result, expected, dtype=torch.float32):
    assert result.dtype == dtype
    # Some of the calls round several times.
    assert_within_rounding(result.cpu(), expected, dtype, roundings=4)
