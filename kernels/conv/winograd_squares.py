"""Winograd F(4x4, 3x3) with the same bits in any plan, so that `auto` can take it.

Its tiles are squares of one frame, on a grid that is fixed in the whole picture. An output's rounding depends on all
that its square reads, so a plan's halo has to hold whole squares.
"""

from dataclasses import dataclass

from ..runtime.compiler import Variant
from .layer import MAX_FRAMES, ConvOutput, ConvWeights
from .method import ConvCall
from .winograd import WinogradMethod
from .winograd_transforms import IN_SPACE, LINES

SQUARE = LINES


@dataclass(frozen=True, eq=False)
class WinogradSquares(WinogradMethod):
    """It never runs the direct kernel."""

    needs_workspace = True
    shapes = (IN_SPACE,)

    @property
    def variants(self) -> tuple[Variant, ...]:
        return self._winograd_variants

    def workspace_bytes(self, height: int, width: int) -> int:
        return self.winograd_bytes(1, 1, MAX_FRAMES, self.layer.time_taps)

    def _launch(self, weights: ConvWeights, call: ConvCall, output: ConvOutput) -> None:
        rows, columns = ((first - square) % SQUARE for first, square in zip(call.corner, call.square, strict=True))
        self._convolve_transformed(weights, call._replace(output=output), (rows, columns))
