"""Touching a result's pages ahead of its parts loses no pixel."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from comfyui_tacit.vae.engine.destination import Destination
from comfyui_tacit.vae.engine.engine import ResultPart
from comfyui_tacit.vae.engine.running_stage import Region


@given(st.lists(st.integers(0, 3), min_size=16, max_size=16))
def test_touches_between_the_parts_of_clips_windows_and_tiles_overwrite_nothing(touches):
    expected = torch.arange(1.0, 1 + 2 * 8 * 2).view(2, 8, 1, 2, 1)
    result = torch.full_like(expected, torch.nan)
    destination = Destination(result)
    for count, (item, window, tile, start) in zip(
        touches, itertools.product((0, 1), (0, 4), (0, 1), (0, 2)), strict=True
    ):
        for _ in range(count):
            destination.touch_next_frame()
        first = window + start
        place = Region(range(first, first + 2), range(1), range(tile, tile + 1))
        pixels = expected[item, first : first + 2, :, tile : tile + 1]
        destination.place(item, ResultPart(pixels, place, range(window, window + 4), tile, 2))
    assert not destination.touch_next_frame()
    assert torch.equal(result, expected)


def test_every_frame_is_touched_once_and_then_no_longer_counts_as_ram_to_come():
    result = torch.full((2, 3, 1, 1, 1), torch.nan)
    destination = Destination(result)
    assert [destination.untouched_bytes for _ in iter(destination.touch_next_frame, False)] == [20, 16, 12, 8, 4, 0]
    assert not result.any()
