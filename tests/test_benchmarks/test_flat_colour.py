"""The measure of a grid in a flat colour, on made-up errors."""

import pytest
import torch

from comfyui_tacit.benchmarks.flat_colour import LATENT_SIZE, grid_columns
from comfyui_tacit.vae.families import wan22

WAN22 = wan22.describe()
SIDE = LATENT_SIZE[1] * WAN22.scale
REFERENCE = torch.rand(1, 1, SIDE, SIDE, 3, generator=torch.Generator().manual_seed(0))


def spreads(error):
    columns = grid_columns(REFERENCE, lambda _: REFERENCE + error / 255, torch.empty(0))
    return pytest.approx((columns["spread over 8 px"], columns["spread over 64 px"]), abs=1e-3)


@pytest.mark.parametrize(("period", "expected"), [(8, (1, 1)), (64, (1 / 8, 1))])
@pytest.mark.parametrize("axis", [2, 3])
def test_lines_in_one_colour_show_at_their_period(axis, period, expected):
    error = torch.zeros_like(REFERENCE)
    error.movedim(axis, 0)[::period, ..., 1] = 1
    assert spreads(error) == expected


def test_a_tint_and_all_that_the_padding_reaches_are_no_grid():
    reach = 0
    for stage in WAN22.stages:
        reach = reach * stage.scale + (stage.reach_in_space or 0)
    inside = slice(reach * WAN22.pixel_patch, -reach * WAN22.pixel_patch)
    error = torch.randn_like(REFERENCE)
    error[:, :, inside, inside] = torch.tensor([1.0, 2.0, 3.0])
    assert spreads(error) == (0, 0)
