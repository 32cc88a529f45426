"""The attention kernel, against torch in fp64."""

import pytest
import torch

from comfyui_tacit.errors import RouteError
from comfyui_tacit.kernels.conv.fused_attention import HEAD_WIDTHS, FusedAttention
from comfyui_tacit.kernels.runtime.launch import launch_counts
from comfyui_tacit.kernels.self_test import check_attention

from support.checks import assert_within_rounding, poisoned_allocations
from support.routes import CPU_WAYS, GPU_WAYS, opened

EMULATED = CPU_WAYS[1]
ON_A_GPU = [way for way in GPU_WAYS if way.values[0].name in ("sm90", "sm80")]


def _attended(way, qkv, queries=slice(None)):
    kernel = "attention_sm90" if (way.name, qkv.shape[2]) == ("sm90", 3 * 384) else "attention"
    frames, before = qkv.to(way.device), launch_counts[kernel]
    operands = [(query[queries], key, value) for query, key, value in (frame.chunk(3, dim=1) for frame in frames)]
    with poisoned_allocations():
        outputs = [frames.new_empty(query.shape) for query, _, _ in operands]
        opened(way, []).fused_attention(qkv.shape[2] // 3).attend(operands, outputs)
    assert launch_counts[kernel] == before + 1
    return torch.stack(outputs).cpu()


def _noise(way, frames, pixels, channels, spread=1):
    qkv = torch.randn(frames, pixels, 3 * channels, generator=torch.Generator().manual_seed(0))
    qkv[..., :channels] *= spread
    return qkv.to(way.dtype)


def _check(way, qkv, queries=slice(None)):
    query, key, value = qkv.double().chunk(3, dim=2)
    expected = torch.softmax(query[:, queries] @ key.mT / key.shape[2] ** 0.5, dim=2) @ value
    assert_within_rounding(_attended(way, qkv, queries), expected, way.dtype)


@pytest.mark.parametrize(("channels", "frames", "pixels"), [(384, 2, 1), (384, 1, 300), (1152, 1, 35)])
@pytest.mark.parametrize("way", [EMULATED], indirect=True)
def test_emulated(way, channels, frames, pixels):
    _check(way, _noise(way, frames, pixels, channels, spread=3), slice(40))


@pytest.mark.parametrize("channels", HEAD_WIDTHS)
@pytest.mark.parametrize("way", ON_A_GPU, indirect=True)
def test_every_width(way, channels):
    for frames, pixels, spread in ((8, 1, 1), (2, 256, 1), (3, 1031, 3), (1, 777, 30)):
        _check(way, _noise(way, frames, pixels, channels, spread))


@pytest.mark.parametrize("channels", [384, 512])
@pytest.mark.parametrize("way", ON_A_GPU, indirect=True)
def test_a_query_gets_the_same_bits_in_any_company(way, channels):
    qkv = _noise(way, 2, 901, channels)
    assert torch.equal(_attended(way, qkv[1:], slice(77, 300)), _attended(way, qkv)[1:, 77:300])


@pytest.mark.parametrize("way", [EMULATED], indirect=True)
def test_the_self_test_sees_a_kernel_that_does_nothing(way, monkeypatch):
    route = opened(way, [])
    check_attention(route, route.fused_attention(384))
    monkeypatch.setattr(FusedAttention, "attend", lambda *_: None)
    with pytest.raises(RouteError, match="values wrong"):
        check_attention(route, route.fused_attention(384))
