"""Cards' nominal speeds, at their boost clocks."""

import re
from typing import NamedTuple

_KIB = 1024
# Shared memory of one multiprocessor. Cards that are not listed have as much as the least of their generation.
_SHARED_KIB = {(7, 0): 96, (7, 5): 64, (8, 0): 164, (8, 7): 164, (9, 0): 228, (10, 0): 228, (10, 3): 228}


def shared_bytes_of(capability: tuple[int, int]) -> int:
    return _SHARED_KIB.get(capability, 100 if capability >= (8, 0) else 64) * _KIB


def is_geforce(name: str) -> bool:
    """Their tensor cores run at half the rate when they sum in fp32. No other card's do."""
    return "GeForce" in name


class ListedCard(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    fp16_sum_tflops: float
    """Of the tensor cores, without sparsity."""
    gigabytes_per_second: float

    @property
    def fp32_sum_tflops(self) -> float:
        return self.fp16_sum_tflops / (2 if is_geforce(self.name) else 1)


CARDS = (
    ListedCard("GeForce RTX 2060", (7, 5), 30, 52, 336),
    ListedCard("GeForce RTX 2060 SUPER", (7, 5), 34, 57, 448),
    ListedCard("GeForce RTX 2070", (7, 5), 36, 60, 448),
    ListedCard("GeForce RTX 2070 SUPER", (7, 5), 40, 72, 448),
    ListedCard("GeForce RTX 2080", (7, 5), 46, 81, 448),
    ListedCard("GeForce RTX 2080 SUPER", (7, 5), 48, 89, 496),
    ListedCard("GeForce RTX 2080 Ti", (7, 5), 68, 108, 616),
    ListedCard("GeForce RTX 3050", (8, 6), 20, 36, 224),
    ListedCard("GeForce RTX 3060", (8, 6), 28, 51, 360),
    ListedCard("GeForce RTX 3060 Ti", (8, 6), 38, 65, 448),
    ListedCard("GeForce RTX 3070", (8, 6), 46, 81, 448),
    ListedCard("GeForce RTX 3070 Ti", (8, 6), 48, 87, 608),
    ListedCard("GeForce RTX 3080", (8, 6), 68, 119, 760),
    ListedCard("GeForce RTX 3080 Ti", (8, 6), 80, 136, 912),
    ListedCard("GeForce RTX 3090", (8, 6), 82, 142, 936),
    ListedCard("GeForce RTX 3090 Ti", (8, 6), 84, 160, 1008),
    ListedCard("GeForce RTX 4060", (8, 9), 24, 60, 272),
    ListedCard("GeForce RTX 4060 Ti", (8, 9), 34, 88, 288),
    ListedCard("GeForce RTX 4070", (8, 9), 46, 117, 504),
    ListedCard("GeForce RTX 4070 SUPER", (8, 9), 56, 142, 504),
    ListedCard("GeForce RTX 4070 Ti", (8, 9), 60, 160, 504),
    ListedCard("GeForce RTX 4070 Ti SUPER", (8, 9), 66, 176, 672),
    ListedCard("GeForce RTX 4080", (8, 9), 76, 195, 717),
    ListedCard("GeForce RTX 4080 SUPER", (8, 9), 80, 209, 736),
    ListedCard("GeForce RTX 4090", (8, 9), 128, 330, 1008),
    ListedCard("GeForce RTX 5050", (12, 0), 20, 53, 320),
    ListedCard("GeForce RTX 5060", (12, 0), 30, 77, 448),
    ListedCard("GeForce RTX 5060 Ti", (12, 0), 36, 95, 448),
    ListedCard("GeForce RTX 5070", (12, 0), 48, 123, 672),
    ListedCard("GeForce RTX 5070 Ti", (12, 0), 70, 176, 896),
    ListedCard("GeForce RTX 5080", (12, 0), 84, 225, 960),
    ListedCard("GeForce RTX 5090", (12, 0), 170, 419, 1792),
    ListedCard("T4", (7, 5), 40, 65, 320),
    ListedCard("TITAN RTX", (7, 5), 72, 130, 672),
    ListedCard("A100", (8, 0), 108, 312, 2039),
    ListedCard("RTX A4000", (8, 6), 48, 77, 448),
    ListedCard("RTX A5000", (8, 6), 64, 111, 768),
    ListedCard("RTX A6000", (8, 6), 84, 155, 768),
    ListedCard("A10", (8, 6), 72, 125, 600),
    ListedCard("A40", (8, 6), 84, 150, 696),
    ListedCard("L4", (8, 9), 58, 121, 300),
    ListedCard("L40S", (8, 9), 142, 362, 864),
    ListedCard("RTX 4000 Ada", (8, 9), 48, 107, 360),
    ListedCard("RTX 6000 Ada", (8, 9), 142, 364, 960),
    ListedCard("H100", (9, 0), 132, 989, 3350),
    ListedCard("H200", (9, 0), 132, 989, 4800),
    ListedCard("B200", (10, 0), 148, 2250, 8000),
    ListedCard("RTX PRO 6000", (12, 0), 188, 504, 1792),
)


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|[\W_]", "", name.lower())


def card_named(name: str) -> ListedCard | None:
    """Case, spaces, quotes and the words NVIDIA and GeForce make no difference."""
    return next((card for card in CARDS if _plain(card.name) == _plain(name)), None)


def nearest_card(name: str, capability: tuple[int, int], multiprocessors: int) -> ListedCard:
    """A listed card's own entry. Any other gets that of the most similar card, with its rates scaled to its size."""

    def distance(card: ListedCard) -> tuple[int, ...]:
        generations = abs(10 * (card.capability[0] - capability[0]) + card.capability[1] - capability[1])
        sizes = abs(card.multiprocessors - multiprocessors)
        return is_geforce(card.name) != is_geforce(name), generations, sizes, _plain(card.name) not in _plain(name)

    nearest = min(CARDS, key=distance)
    tflops = nearest.fp16_sum_tflops * multiprocessors / nearest.multiprocessors
    return nearest._replace(multiprocessors=multiprocessors, fp16_sum_tflops=tflops)
