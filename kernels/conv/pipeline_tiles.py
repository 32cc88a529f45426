"""Which tile the sm80, sm75 and simt convolutions use on a card."""

import functools
from dataclasses import dataclass

from ...errors import UnsuitedRouteError
from ..layout.frames import RUN, round_up
from ..runtime.card import Card
from .problem import Problem, Storage, Tile, cheapest_channels

WARPS = 4
BLOCKS_TOGETHER = 2
"""Blocks that should share a multiprocessor, so that one computes while another waits."""

_TILE_WIDTH = 16
_TILE_CHANNELS = (32, 64, 96)


@dataclass(frozen=True)
class Pipeline:
    """The tiles that one kernel can run."""

    shapes: tuple[tuple[int, int], ...]
    """(rows of pixels per warp, channels per step), fastest first. Registers bound the rows."""
    slot_bytes: int
    """What a run of channels takes in shared memory."""

    def shared_bytes(self, tile: Tile) -> int:
        """Two patches and two columns of taps, as conv_pipeline.cu lays them out."""
        runs = tile.block_k // RUN
        patch_slots = runs * round_up(tile.patch_pixels, 8) + 8
        return 2 * (patch_slots + tile.taps * runs * tile.channels) * self.slot_bytes

    def choose_tile(self, problem: Problem, card: Card) -> Tile:
        # Only a decoder's last layer, which has few channels, stores floats.
        choices = _TILE_CHANNELS[:1] if problem.storage == Storage.FLOATS else _TILE_CHANNELS
        channels = cheapest_channels(problem.out_channels, choices)
        return _fitting_tile(self, channels, problem.patch_taps, problem.storage, card)


@functools.cache
def _fitting_tile(pipeline: Pipeline, channels: int, taps: int, storage: Storage, card: Card) -> Tile:
    for warp_rows, block_k in pipeline.shapes:
        tile = Tile(channels, _TILE_WIDTH, WARPS * warp_rows, taps, block_k, storage)
        if card.blocks_that_fit(pipeline.shared_bytes(tile)) >= BLOCKS_TOGETHER:
            return tile
    raise UnsuitedRouteError(f"no tile fits the {card.shared_bytes // 1024} KiB of shared memory on {card.name}")


SM80 = Pipeline(shapes=((4, 32), (4, 16)), slot_bytes=16)
SM75 = Pipeline(shapes=((2, 16),), slot_bytes=16)
SIMT = Pipeline(shapes=((2, 8),), slot_bytes=32)
