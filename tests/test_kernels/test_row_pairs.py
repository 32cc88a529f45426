"""The row pairs' kernels against float64, their self-test, and conv3d's use of them."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tacit import InputError, RouteError, conv3d
from comfyui_tacit.kernels.conv import pack_weights
from comfyui_tacit.kernels.conv.arithmetic import Arithmetic
from comfyui_tacit.kernels.conv.layer import MAX_FRAMES, ConvLayer, new_output
from comfyui_tacit.kernels.conv.method import ConvCall
from comfyui_tacit.kernels.routes import check_arithmetic, trusted_route

from support.checks import assert_within_rounding, by_row_pairs, poisoned_allocations
from support.emulator import emulating
from support.fused_conv import check, layers, random_problem
from support.routes import BF16, CPU, GEFORCE_WAYS, opened

HALF = Arithmetic(row_pairs=True, half_sums=True, fp16_operands=True)
ARITHMETICS = {
    "fp16 chains": HALF,
    "fp32 sums": HALF._replace(half_sums=False),
    "own dtype": Arithmetic(row_pairs=True),
}
EVERY_ARITHMETIC = pytest.mark.parametrize("arithmetic", ARITHMETICS.values(), ids=ARITHMETICS)
ON_A_GEFORCE = pytest.mark.parametrize("way", GEFORCE_WAYS, indirect=True)


def launching(arithmetic):
    return by_row_pairs("half_pairs" if arithmetic.half_sums else "pairs")


@EVERY_ARITHMETIC
@ON_A_GEFORCE
def test_random_layers(way, arithmetic):
    examples, in_channels, out_channels, side, most_frames = (
        (5, 40, 100, 19, 2) if way.is_emulated else (40, 100, 300, 50, MAX_FRAMES)
    )
    served = layers(in_channels, out_channels).filter(lambda layer: layer.space_taps == 3 and not layer.upsample)

    @settings(max_examples=examples)
    @given(served, st.tuples(*[st.integers(1, side)] * 2), st.integers(0, 3), st.data())
    def run(layer, size, first_row, data):
        layer = dataclasses.replace(layer, fp16_normed=data.draw(st.booleans()))
        frames, history = data.draw(st.integers(1, most_frames)), data.draw(st.integers(0, layer.time_taps - 1))
        options = not layer.float_output and data.draw(st.booleans()), data.draw(st.booleans())
        edges = [sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size]
        part = data.draw(st.sampled_from([None, [range(*pair) for pair in edges]]))
        with launching(arithmetic):
            check(opened(way, []), layer, size, history, frames, *options, part, None, arithmetic, first_row)

    run()


@pytest.mark.parametrize(("channels", "mode"), [(96, "zeros"), (128, "reflect")])
@ON_A_GEFORCE
def test_several_tiles_from_an_odd_row(way, channels, mode):
    layer = ConvLayer(
        24 if way.is_emulated else channels, channels, 3, 3, norm=True, padding_mode=mode, fp16_normed=True
    )
    size, frames = ((32, 3), 1) if way.is_emulated else ((160, 203), 4)
    with launching(HALF):
        check(opened(way, []), layer, size, 2, frames, True, in_place=True, arithmetic=HALF, first_row=1)


def convolved(way, arithmetic, frame, first_row=0):
    layer, route = ConvLayer(16, 16, 1, 3, padding_mode="replicate"), opened(way, [])
    weights, *_ = random_problem(route, layer, (1, 1), 0, 1, with_residual=False)
    frame = frame.to(way.device, arithmetic.operand_dtype(way.dtype)).view(way.dtype)
    with launching(arithmetic), poisoned_allocations():
        output = new_output(layer, [frame])
        route.method(layer, arithmetic).pack(weights).convolve(ConvCall([], [frame], [], output, first_row=first_row))
    return output.raw[0]


@EVERY_ARITHMETIC
@ON_A_GEFORCE
def test_a_flat_frame_has_no_stripes(way, arithmetic):
    result = convolved(way, arithmetic, torch.linspace(-2, 3, 16).repeat(7, 5, 1))
    assert result.float().std() > 0.1
    assert torch.equal(result, result[:1, :1].expand_as(result))


@ON_A_GEFORCE
def test_rows_pair_by_their_place_in_the_picture_and_read_only_their_own_three(way):
    frame = torch.randn(12, 9, 16, generator=torch.Generator().manual_seed(0))
    whole = convolved(way, HALF, frame)
    for top, bottom in [(1, 10), (2, 11), (3, 8)]:
        part = frame[top:bottom].clone()
        part[0] = part[-1] = torch.nan
        assert torch.equal(convolved(way, HALF, part, first_row=top)[2:-2], whole[top + 2 : bottom - 2])
    assert not torch.equal(convolved(way, HALF, frame, first_row=1), whole)


def test_the_self_test_passes_and_catches_a_wrong_transform(monkeypatch):
    transform = pack_weights._for_pairs
    with emulating(self_test=True):
        route = trusted_route("sm80", CPU, BF16)
        with launching(HALF):
            check_arithmetic(route, HALF)
        check_arithmetic.forget()
        monkeypatch.setattr(pack_weights, "_for_pairs", lambda *args: transform(*args)[:, :, :, [0, 2, 1, 3]])
        with pytest.raises(RouteError, match="self-test got"):
            check_arithmetic(route, HALF)


@pytest.mark.parametrize(
    ("options", "loudness", "time_taps", "kinds"),
    [
        ({}, 1, 3, []),
        ({"algorithm": "auto"}, 1, 3, ["half_pairs"]),
        ({"algorithm": "auto"}, 5000, 3, []),
        ({"algorithm": "auto"}, 1e-4, 3, []),
        ({"algorithm": "auto"}, 1, 4, []),
    ],
    ids=["default", "auto", "could overflow", "faint", "four time taps"],
)
@ON_A_GEFORCE
def test_conv3d_sums_in_fp16_only_if_asked_and_its_operands_fit(way, options, loudness, time_taps, kinds):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator) for shape in [(2, 12, 3, 5, 4), (10, 6, time_taps, 3, 3), (10,)]
    )
    x, weight, bias = (tensor.to(way.device, way.dtype) for tensor in (x * loudness, weight / 8, bias))
    arguments = {"padding": (5, 1, 2), "dilation": (2, 1, 1), "groups": 2}
    with by_row_pairs(*kinds), poisoned_allocations():
        result = conv3d(x, weight, bias, **arguments, route=way.name, **options)
    expected = F.conv3d(x.double(), weight.double(), bias.double(), **arguments)
    assert_within_rounding(result, expected, way.dtype, roundings=1 + 2 * len(kinds))


@pytest.mark.parametrize("quiet", ["item", "group", "frame", "filter"])
@pytest.mark.parametrize("way", GEFORCE_WAYS[:1], indirect=True)
def test_conv3d_stays_direct_if_any_part_is_too_faint_for_fp16_but_not_if_it_is_zero(way, quiet):
    x, weight = torch.ones(2, 16, 2, 4, 4, dtype=way.dtype), torch.ones(8, 8, 1, 3, 3, dtype=way.dtype)
    part = {"item": x[1], "group": x[:, 8:], "frame": x[:, :, 0], "filter": weight[3]}[quiet]
    for value, kinds in ((2**-30, []), (0, ["half_pairs"])):
        part.fill_(value)
        with by_row_pairs(*kinds):
            result = conv3d(x, weight, groups=2, route=way.name, algorithm="auto")
        assert torch.equal(result.double(), F.conv3d(x.double(), weight.double(), groups=2))


def test_conv3d_lists_its_algorithms():
    with pytest.raises(InputError, match="auto, direct, winograd"):
        conv3d(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1), algorithm="fft")
