"""Which tile the sm80, sm75 and simt convolutions use on a card."""

import functools
from dataclasses import dataclass, replace

from ...errors import UnsuitedRouteError
from ..layout.frames import RUN, round_up
from ..runtime.card import Card
from .params import MAX_TIME_TAPS
from .problem import Problem, Storage, Tile, cheapest_channels

_TILE_WIDTH = 16
_TILE_CHANNELS = (32, 64, 96)
_DIRECT_WARPS, _ROW_PAIR_WARPS = 4, 8


def warps_of(tile: Tile) -> int:
    return _ROW_PAIR_WARPS if tile.arithmetic.row_pairs else _DIRECT_WARPS


def blocks_together(tile: Tile) -> int:
    """On one multiprocessor. Of two, one computes while the other waits; row pairs have registers for one alone."""
    return 1 if tile.arithmetic.row_pairs else 2


@dataclass(frozen=True)
class Pipeline:
    """The tiles that one route can run."""

    shapes: tuple[tuple[int, int], ...]
    """The direct algorithm's (rows per warp, channels per step), fastest first. Registers bound the rows."""
    slot_bytes: int
    """What a run of channels takes in shared memory."""
    row_pair_buffers: int = 0

    def shared_bytes(self, tile: Tile) -> int:
        """As conv_pipeline.cu and conv_row_pairs.cu lay it out."""
        runs = tile.block_k // RUN
        patch_slots, column_slots = runs * round_up(tile.patch_pixels, 8) + 8, runs * tile.channels
        if not tile.arithmetic.row_pairs:
            return 2 * (patch_slots + tile.taps * column_slots) * self.slot_bytes
        sources = 8 * (MAX_TIME_TAPS + 3) + 4 * runs * tile.patch_pixels
        return self.row_pair_buffers * (patch_slots + tile.step_taps * column_slots) * self.slot_bytes + sources

    def _channel_choices(self, problem: Problem, card: Card) -> tuple[int, ...]:
        if problem.storage == Storage.FLOATS:
            return _TILE_CHANNELS[:1]  # Only a network's last layer, which has few channels, stores floats.
        is_turing_loop = problem.arithmetic.row_pairs and self.row_pair_buffers == 1
        if problem.arithmetic.half_sums:
            # The widest tile's chains leave no register for scattered stores, or for Turing's loop on a later card.
            would_spill = problem.storage == Storage.ELEMENTS or (is_turing_loop and card.capability >= (8, 0))
        else:
            would_spill = is_turing_loop
        return _TILE_CHANNELS[:-1] if would_spill else _TILE_CHANNELS

    def choose_tile(self, problem: Problem, card: Card) -> Tile:
        channels = cheapest_channels(problem.out_channels, self._channel_choices(problem, card))
        if not problem.arithmetic.row_pairs:
            tile = _fitting_tile(self, channels, problem.patch_taps, problem.storage, card)
            # Winograd packs its weights by this tile, in the operands' type.
            return replace(tile, arithmetic=problem.arithmetic)
        with_shift = problem.shifts and problem.out_channels <= channels
        return Tile(
            channels, _TILE_WIDTH, 2 * _ROW_PAIR_WARPS, 3, 2 * RUN, problem.storage, with_shift, problem.arithmetic
        )


@functools.cache
def _fitting_tile(pipeline: Pipeline, channels: int, taps: int, storage: Storage, card: Card) -> Tile:
    for warp_rows, block_k in pipeline.shapes:
        tile = Tile(channels, _TILE_WIDTH, _DIRECT_WARPS * warp_rows, taps, block_k, storage)
        if card.blocks_that_fit(pipeline.shared_bytes(tile)) >= blocks_together(tile):
            return tile
    raise UnsuitedRouteError(f"no tile fits the {card.shared_bytes // 1024} KiB of shared memory on {card.name}")


SM80 = Pipeline(shapes=((4, 32), (4, 16)), slot_bytes=16, row_pair_buffers=2)
SM75 = Pipeline(shapes=((2, 16),), slot_bytes=16, row_pair_buffers=1)
SIMT = Pipeline(shapes=((2, 8),), slot_bytes=32)
