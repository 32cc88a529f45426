"""How one layer runs on one route. The planner prices a method, and the packed layer launches that same one."""

import abc
from collections.abc import Hashable, Iterable
from typing import NamedTuple, Protocol

import torch

from .arithmetic import DIRECT, Arithmetic
from .group_norm import Band
from .layer import ConvLayer, ConvOutput, ConvWeights
from .pixel_patches import Patches


class Blocks(NamedTuple):
    """The blocks in which a layer's work is done. One that is partly empty takes as long as a full one."""

    height: int = 1
    width: int = 1
    """Both in pixels of the output, before any upsampling."""
    sharing_pixels: int = 1
    """How many blocks cover the same pixels, each with filters of its own."""
    at_once: int = 1
    relative_time: float = 1
    """Of a block, beside the direct algorithm's."""
    relative_speed: float = 1
    """Of a multiprocessor, beside an H100's."""
    frames: int = 1


class Method(abc.ABC):
    """A layer's tile, precision and algorithm. They depend on the layer and the card, and never on the frames."""

    layer: ConvLayer
    enlarges_residuals = False
    """Whether a call's residuals are the small frames around an upsampling, as enlarge.py reads them."""
    needs_workspace = False

    @property
    def arithmetic(self) -> Arithmetic:
        return DIRECT

    @property
    @abc.abstractmethod
    def packing(self) -> Hashable:
        """Methods that agree in this can use each other's packed weights."""

    @property
    @abc.abstractmethod
    def blocks(self) -> Blocks: ...

    @property
    @abc.abstractmethod
    def packed_bytes(self) -> tuple[int, int, int]:
        """The size of each part of the packed weights, at most."""

    @abc.abstractmethod
    def scratch_bytes(self, height: int, width: int, time_taps: int) -> int:
        """What `convolve` allocates for input frames of this size, if `time_taps` of its taps read anything."""

    def workspace_bytes(self, height: int, width: int) -> int:
        """What a call's `workspace` must hold for input frames of this size."""
        return 0

    @abc.abstractmethod
    def pack(self, weights: ConvWeights) -> "PackedLayer":
        """All but the weight comes in fp32."""

    @abc.abstractmethod
    def convolve(self, weights: ConvWeights, call: "ConvCall") -> None: ...


class ConvCall(NamedTuple):
    """The frames of one call, all in the layout of frames.py."""

    history: list[torch.Tensor]
    """The `time_taps - 1` frames before `frames`, or fewer, with zeros before them whatever pads the sides."""
    frames: list[torch.Tensor]
    residuals: list[torch.Tensor]
    """None, or one for each output frame, which may be that output itself."""
    output: ConvOutput
    corner: tuple[int, int] = (0, 0)
    """Outputs may be a part of the whole, starting at this row and column of the input."""
    workspace: torch.Tensor | None = None
    """Bytes that a section's layers share. Those that could take Winograd get them only where that pays."""
    first_row: int = 0
    """The row of the whole picture at which the input starts."""
    band: Band | None = None
    """For a GroupNorm, unless the outputs are whole frames."""
    ends_pair: bool = False
    """Whether the first of `frames` is the second of a pair."""
    square: tuple[int, int] = (0, 0)
    """A row and column of the input, or outside it, at which one of the squares of winograd_squares.py starts."""


class PackedLayer(NamedTuple):
    method: Method
    weights: ConvWeights

    def convolve(self, call: ConvCall) -> None:
        self.method.convolve(self.weights, call)


class ConvRoute(Hashable, Protocol):
    """One way to run convolutions, on one device in one dtype."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def name(self) -> str: ...

    @property
    def relative_speed(self) -> float:
        """Beside the same route on an H100."""

    def method(self, layer: ConvLayer) -> Method:
        """Or raise UnsuitedRouteError."""

    def prepare(self, layers: Iterable[ConvLayer]) -> None:
        """Get ready to run `layers`, or raise RouteError with the reason."""

    def enlarge(self, small: torch.Tensor, large: torch.Tensor) -> None:
        """See enlarge.py."""

    def gather_patches(self, picture: torch.Tensor, patches: Patches, frame: torch.Tensor) -> None:
        """See pixel_patches.py."""
