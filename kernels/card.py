"""What the kernels need to know about a GPU."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)


@functools.cache
def card_of(device: torch.device) -> Card | None:
    """The NVIDIA card behind `device`, or None for any other kind of device."""
    # ROCm also calls its devices "cuda", and reports some of them as capability 9.0.
    if device.type != "cuda" or torch.version.hip:
        return None
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.name, (properties.major, properties.minor), properties.multi_processor_count)
