"""What the kernels need to know about a GPU."""

import functools
import re
from dataclasses import dataclass

import torch

_KIB = 1024
# Shared memory of one multiprocessor. Cards that are not listed have as much as the least of their generation.
_SHARED_KIB = {(7, 0): 96, (7, 5): 64, (8, 0): 164, (8, 7): 164, (9, 0): 228, (10, 0): 228, (10, 3): 228}
# These Turing cards take mma instructions, but run them on their ordinary cores.
_TURING_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16|MX ?[45]50|\bT(400|500|550|600|1000|1200|2000)\b")


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def is_zluda(self) -> bool:
        """An AMD or Intel card behind a CUDA driver. Its capability is invented."""
        return "[ZLUDA]" in self.name

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_tensor_cores(self) -> bool:
        return self.capability >= (7, 0) and not self.is_zluda and not _TURING_WITHOUT_TENSOR_CORES.search(self.name)

    @property
    def shared_bytes(self) -> int:
        """Shared memory of one multiprocessor."""
        least = 100 if self.capability >= (8, 0) and not self.is_zluda else 64
        return _SHARED_KIB.get(self.capability, least) * _KIB

    def blocks_that_fit(self, block_shared_bytes: int) -> int:
        """How many blocks a multiprocessor's shared memory holds. From Ampere on, the driver takes 1 KiB of each."""
        return self.shared_bytes // (block_shared_bytes + _KIB * (self.capability >= (8, 0)))


@functools.cache
def card_of(device: torch.device) -> Card | None:
    """The NVIDIA card behind `device`, or None for any other kind of device."""
    # ROCm also calls its devices "cuda", and reports some of them as capability 9.0.
    if device.type != "cuda" or torch.version.hip:
        return None
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.name, (properties.major, properties.minor), properties.multi_processor_count)
