"""A layer with a GroupNorm on every route, against torch's in fp64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from comfyui_tacit.kernels.conv.group_norm import Band, new_totals
from comfyui_tacit.kernels.conv.layer import ConvLayer, ConvWeights, new_output
from comfyui_tacit.kernels.conv.method import ConvCall
from comfyui_tacit.kernels.runtime.launch import launch_counts

from support.checks import assert_within_rounding, on_route, poisoned_allocations
from support.routes import GPU, WAYS, opened


class Case:
    """A pointwise layer, so that a band needs no halo."""

    def __init__(self, way, channels, size, mean=0, silu=True):
        self.way, generator = way, torch.Generator().manual_seed(0)
        self.layer = ConvLayer(8, channels, 1, 1, norm=True, silu=silu, epsilon=1e-6, norm_groups=32)
        weight, bias, self.affine, frames = (
            torch.randn(shape, generator=generator)
            for shape in ((channels, 8, 1, 1, 1), (channels,), (2, channels), (2, *size, 8))
        )
        parts = (part.to(way.device) for part in (weight / 3, mean + bias / 2, self.affine))
        self.packed = opened(way, [self.layer]).method(self.layer).pack(ConvWeights(*parts))
        self.frames = frames.to(way.device, way.dtype)

    def run(self, rows=slice(None), band=None):
        frames, before = list(self.frames[:, rows]), launch_counts.copy()
        with on_route(self.way.name), poisoned_allocations():
            output = new_output(self.layer, frames)
            self.packed.convolve(ConvCall([], frames, [], output, band=band))
        assert any(name.startswith("group_") for name in launch_counts - before) == (self.way.name != "torch")
        return [torch.stack(part).cpu() for part in output]

    def expected(self, raw):
        normed = F.group_norm(raw.double().movedim(-1, 1), 32, *self.affine.double(), eps=1e-6).movedim(1, -1)
        return F.silu(normed) if self.layer.silu else normed


@pytest.mark.parametrize(
    ("channels", "size", "silu"),
    [(32, (1, 1), True), (96, (3, 47), True), (64, (261, 2), False), (1024, (2, 19), True)],
)
@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_it_is_torchs_group_norm(way, channels, size, silu):
    if way.device == GPU and channels == 96:
        size = 301, 523
    case = Case(way, channels, size, silu=silu)
    raw, normed = case.run()
    assert_within_rounding(normed, case.expected(raw), way.dtype, roundings=1 if size != (1, 1) else 30)


@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_a_mean_of_a_thousand_deviations(way):
    # In bf16 such values would all be one number.
    case = Case(way, 64, (5, 211), mean=100 if way.dtype == torch.bfloat16 else 1000)
    raw, normed = case.run()
    assert_within_rounding(normed, case.expected(raw), way.dtype, roundings=20 if way.dtype == torch.float32 else 1)


@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_bands_of_rows_change_no_bit(way):
    case = Case(way, 96, (9, 23), mean=3)
    _, whole = case.run()
    band = Band(new_totals(2, 32, way.device), 9 * 23)
    for top, bottom in itertools.pairwise((0, 1, 6, 9)):
        halo = min(top, 1)
        case.run(slice(top - halo, bottom + 1), band._replace(summed_rows=range(halo, halo + bottom - top)))
    banded = torch.cat([case.run(rows, band)[1] for rows in (slice(4), slice(4, 9))], dim=1)
    torch.testing.assert_close(banded, whole, rtol=0, atol=1e-5 * (way.name == "torch"))
