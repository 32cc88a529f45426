"""A decoder's weights, and their packed form for the route in use."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping

import torch

from ...kernels.conv.layer import ConvWeights
from ...kernels.conv.method import Method, PackedLayer
from ...kernels.layout.frames import round_up
from ..network.description import Description
from ..network.stage import Stage
from ..planner.program import Program
from ..planner.slots import ALIGNMENT
from .memory import plain_empty
from .programs import Programs

_Weights = list[list[ConvWeights]]
"""For each stage, its layers."""


class Model:
    def __init__(
        self,
        description: Description,
        weights: Mapping[str, torch.Tensor],
        device: torch.device,
        dtype: torch.dtype,
        resident: bool = True,
        auto_dtype: torch.dtype | None = None,
    ) -> None:
        """`weights` stay on the host. Unless `resident`, so do the packed ones between decodes.

        The algorithm `auto` starts in `auto_dtype`, if one is given.
        """
        self.auto_dtype = auto_dtype or dtype
        self.description, self.weights, self.device, self.dtype = description, weights, device, dtype
        self._resident = resident or device.type == "cpu"
        self.programs = Programs(description, weights, device)
        self._packed: dict[Hashable, _Weights] = {}

    def resident_bytes(self) -> int:
        """The weights that are on the device already, or that `packed_for` would free there."""
        packed = next(iter(self._packed.values()), []) if self._resident else []
        return sum(part.numel() * part.element_size() for stage in packed for weights in stage for part in weights)

    def packed_for(self, program: Program) -> list[list[PackedLayer]]:
        """Each stage's layers, on the device. Only the latest packing is kept."""
        stages = zip(program.methods, self._packed_weights(program), strict=True)
        return [list(map(PackedLayer, methods, weights)) for methods, weights in stages]

    def _packed_weights(self, program: Program) -> _Weights:
        if (packed := self._packed.get(program.packing)) is not None:
            return packed if self._resident else self._in_one_block(packed, program)
        self._packed = {}

        def pack(stage: Stage, methods: Iterable[Method]) -> Iterator[ConvWeights]:
            for filters, method in zip(stage.layers, methods, strict=True):
                dtype = method.arithmetic.operand_dtype(program.route.dtype)
                yield method.pack(stage.read_weights(filters, self.weights, self.device, dtype)).weights

        packed = self._in_one_block(map(pack, self.description.stages, program.methods), program)
        kept = packed if self._resident else [list(map(self._parked, stage)) for stage in packed]
        self._packed = {program.packing: kept}
        return packed

    def _in_one_block(self, stages: Iterable[Iterable[ConvWeights]], program: Program) -> _Weights:
        """Apart, they would lie among the leftovers of packing, and keep the allocator from giving those back."""
        block = plain_empty((program.weight_bytes,), torch.uint8, self.device)

        def placed(part: torch.Tensor) -> torch.Tensor:
            nonlocal block
            size = round_up(part.numel() * part.element_size(), ALIGNMENT)
            memory, block = block[:size], block[size:]
            return memory.view(part.dtype).as_strided(part.shape, part.stride()).copy_(part, non_blocking=True)

        # A loop's variable would keep one layer alive while the next is packed.
        return [list(map(lambda weights: ConvWeights(*map(placed, weights)), stage)) for stage in stages]  # noqa: C417

    def _parked(self, weights: ConvWeights) -> ConvWeights:
        if self.device.type == "cuda":
            # Pinned memory makes the upload at the start of each decode a few milliseconds, but Windows has little.
            with contextlib.suppress(RuntimeError):
                return ConvWeights(*(torch.empty_like(x, device="cpu", pin_memory=True).copy_(x) for x in weights))
        return ConvWeights(*(x.cpu() for x in weights))
