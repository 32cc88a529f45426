"""Hopper's frame pairs against float64, and the bits that a frame has with and without its partner."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tacit import RouteError
from comfyui_tacit.kernels.conv import pack_weights
from comfyui_tacit.kernels.conv.arithmetic import Arithmetic
from comfyui_tacit.kernels.conv.layer import MAX_FRAMES, ConvLayer, new_output
from comfyui_tacit.kernels.conv.method import ConvCall
from comfyui_tacit.kernels.conv.problem import PADDING_MODES
from comfyui_tacit.kernels.self_test import check_known_answer

from support.checks import by_frame_pairs, poisoned_allocations
from support.fused_conv import check, random_problem
from support.routes import BF16, FP16, GPU, Way, opened

pytestmark = pytest.mark.gpu("sm90")

IN_FP16 = Arithmetic(fp16_operands=True, frame_pairs=True)
EVERY_ARITHMETIC = pytest.mark.parametrize(
    ("dtype", "arithmetic"),
    [(BF16, IN_FP16), (BF16, Arithmetic(frame_pairs=True)), (FP16, IN_FP16)],
    ids=["fp16 in bf16", "bf16", "fp16"],
)
EVERY_TILE = pytest.mark.parametrize("channels", [96, 128, 160, 192])


def route_in(dtype):
    return opened(Way("sm90", GPU, dtype), [])


@EVERY_ARITHMETIC
@pytest.mark.parametrize("channels", [90, 128, 320, 192])
def test_random_layers(dtype, arithmetic, channels):
    @settings(max_examples=15)
    @given(st.integers(1, 100), st.tuples(*[st.integers(1, 60)] * 2), st.integers(1, MAX_FRAMES), st.data())
    def run(in_channels, size, frames, data):
        keeps_raw, norm = data.draw(st.sampled_from([(True, False), (True, True), (False, True)]))
        frame_split, pixel_split = data.draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (2, 2)]))
        layer = ConvLayer(in_channels, channels, 3, 3, frame_split=frame_split, pixel_split=pixel_split, norm=norm)
        mode = data.draw(st.sampled_from(PADDING_MODES))
        layer = dataclasses.replace(layer, keeps_raw=keeps_raw, padding_mode=mode, fp16_normed=True)
        history = data.draw(st.integers(0, 2))
        with_residual, in_place, ends_pair = (data.draw(st.booleans()) for _ in range(3))
        edges = [sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size]
        part = data.draw(st.sampled_from([None, [range(*pair) for pair in edges]]))
        options = {"part": part, "arithmetic": arithmetic, "ends_pair": ends_pair}
        with by_frame_pairs():
            check(route_in(dtype), layer, size, history, frames, with_residual, in_place, **options)

    run()


@EVERY_TILE
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_several_tiles_to_a_block(channels, mode):
    layer = ConvLayer(channels, channels, 3, 3, norm=True, padding_mode=mode, fp16_normed=True)
    with by_frame_pairs():
        check(route_in(BF16), layer, (130, 163), 2, 4, True, in_place=True, arithmetic=IN_FP16, ends_pair=True)


def convolver(dtype, arithmetic, channels):
    """A function of some frames with their history, and six frames for it."""
    route, layer = route_in(dtype), ConvLayer(72, channels, 3, 3, norm=True, fp16_normed=True)
    weights, _, clip, residuals = random_problem(route, layer, (27, 21), 0, 6, with_residual=True)
    packed = route.method(layer, arithmetic).pack(weights)

    def convolve(history, frames, ends_pair):
        with by_frame_pairs(), poisoned_allocations():
            output = new_output(layer, frames)
            packed.convolve(ConvCall(history, frames, residuals[:1] * len(frames), output, ends_pair=ends_pair))
        return torch.cat([torch.stack(part).view(torch.int16) for part in output], dim=-1)

    return convolve, [frame.to(arithmetic.operand_dtype(dtype)).view(dtype) for frame in clip]


@EVERY_ARITHMETIC
@EVERY_TILE
def test_a_frame_has_the_same_bits_in_any_call(dtype, arithmetic, channels):
    convolve, clip = convolver(dtype, arithmetic, channels)
    whole = convolve([], clip, ends_pair=True)
    for start, stop in itertools.combinations(range(len(clip) + 1), 2):
        part = convolve(clip[max(0, start - 2) : start], clip[start:stop], ends_pair=start % 2 == 0)
        assert torch.equal(part, whole[start:stop])
    assert not torch.equal(convolve([], clip, ends_pair=False), whole)


@EVERY_ARITHMETIC
def test_steady_frames_give_steady_frames(dtype, arithmetic):
    convolve, clip = convolver(dtype, arithmetic, 192)
    first, second = convolve(clip[:1] * 2, clip[:1] * 2, ends_pair=False)
    assert first.unique().numel() > 1000
    assert torch.equal(first, second)


def test_the_self_test_passes_and_catches_a_wrong_transform(monkeypatch):
    route, transform = route_in(BF16), pack_weights._for_pairs
    with by_frame_pairs():
        check_known_answer(route, IN_FP16)
    monkeypatch.setattr(pack_weights, "_for_pairs", lambda *args: transform(*args)[:, :, [0, 2, 1, 3]])
    with pytest.raises(RouteError, match="self-test got"):
        check_known_answer(route, IN_FP16)
