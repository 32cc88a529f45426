"""What the kernels need to know about a GPU."""

import functools
import os
import re
from dataclasses import dataclass

import torch

from ...errors import InputError
from .card_table import CARDS, ListedCard, card_named, is_geforce, nearest_card, shared_bytes_of

CARD_VARIABLE = "TACIT_CARD"

_KIB = 1024
# These Turing cards take mma instructions, but run them on their ordinary cores.
_TURING_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16|MX ?[45]50|\bT(400|500|550|600|1000|1200|2000)\b")


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    real_capability: tuple[int, int] | None = None
    """Of the card that runs the kernels, where TACIT_CARD has them chosen as for another."""

    @functools.cached_property
    def speeds(self) -> ListedCard:
        return nearest_card(self.name, self.capability, self.multiprocessors)

    @property
    def sums_faster_in_fp16(self) -> bool:
        return self.has_tensor_cores and is_geforce(self.name)

    @property
    def has_wide_tensor_cores(self) -> bool:
        """From A100 to B200, a multiprocessor multiplies at least twice as much in a cycle as an RTX card's does."""
        return self.capability == (8, 0) or self.capability[0] in (9, 10, 11)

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
        return 64 * _KIB if self.is_zluda else shared_bytes_of(self.capability)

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
    card = Card(properties.name, (properties.major, properties.minor), properties.multi_processor_count)
    named = os.environ.get(CARD_VARIABLE, "").strip()
    return standing_in_for(named, card) if named else card


def standing_in_for(name: str, real: Card) -> Card:
    if (listed := card_named(name)) is None:
        raise InputError(
            f"{CARD_VARIABLE}={name} names no card that Tacit knows. Unset it, or choose one of: "
            f"{', '.join(card.name.removeprefix('GeForce ') for card in CARDS)}."
        )
    card = Card(f"{listed.name} (by {CARD_VARIABLE})", listed.capability, listed.multiprocessors, real.capability)
    # Hopper's own instructions run on no later card.
    has_instructions = (
        real.capability == (9, 0) if card.capability == (9, 0) else real.capability >= min(card.capability, (8, 0))
    )
    if not (real.has_tensor_cores and has_instructions and card.shared_bytes <= real.shared_bytes):
        raise InputError(
            f"{real.name} cannot run the kernels of {CARD_VARIABLE}={name}. Unset it, or name an older card."
        )
    return card
