"""What each route needs of a card. Its convolution and its matrix product both derive from one of these."""

import abc
from typing import ClassVar

import torch

from ...errors import UnsuitedRouteError
from .card import Card
from .compiler import architecture_for
from .target import Target

H100_MULTIPROCESSORS = 132
_SHARE_OF_PEAK = 0.9


class Hardware(abc.ABC):
    name: ClassVar[str]
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.bfloat16, torch.float16)
    before_ampere: ClassVar[bool] = False
    tensor_cores: ClassVar[bool] = True
    most_tflops: ClassVar[float]
    """About what its kernels can reach on an H100, where the planner's weights were measured."""

    def __init__(self, card: Card, device: torch.device, dtype: torch.dtype) -> None:
        """Raises UnsuitedRouteError for a card or dtype that the route is not meant for. Touches no GPU."""
        self.check_card(card)
        if dtype not in self.dtypes:
            raise UnsuitedRouteError(f"it computes in {' or '.join(map(str, self.dtypes))}, not {dtype}")
        self.card, self.device, self.dtype = card, device, dtype
        self.target = Target(self.architecture(), dtype, self.before_ampere)

    @abc.abstractmethod
    def check_card(self, card: Card) -> None: ...

    @abc.abstractmethod
    def load(self) -> None:
        """Compile and load what the self-test needs, or raise RouteError."""

    @property
    def relative_speed(self) -> float:
        """Of the direct algorithm on this card, beside the same route on an H100."""
        if not self.tensor_cores:
            return self.card.multiprocessors / H100_MULTIPROCESSORS
        return min(1, _SHARE_OF_PEAK * self.card.speeds.fp32_sum_tflops / self.most_tflops)

    def architecture(self) -> str:
        return architecture_for(self.card)


def _check_tensor_cores(card: Card, capability: tuple[int, int], series: str) -> None:
    if card.capability < capability or not card.has_tensor_cores:
        raise UnsuitedRouteError(f"it needs the tensor cores of an {series} or newer card, which {card.name} lacks")


class Sm90(Hardware):
    name, most_tflops = "sm90", 670

    def check_card(self, card: Card) -> None:
        if card.capability != (9, 0) or card.is_zluda:
            raise UnsuitedRouteError(f"it needs a Hopper card (H100, H200), not {card.name}")

    def architecture(self) -> str:
        return "sm_90a"


class Sm80(Hardware):
    name, most_tflops = "sm80", 480

    def check_card(self, card: Card) -> None:
        _check_tensor_cores(card, (8, 0), "RTX 30")


class Sm75(Hardware):
    name, most_tflops = "sm75", 320
    dtypes = (torch.float16,)
    before_ampere = True

    def check_card(self, card: Card) -> None:
        _check_tensor_cores(card, (7, 5), "RTX 20")


class Simt(Hardware):
    name, most_tflops = "simt", 40
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    before_ampere, tensor_cores = True, False

    def check_card(self, card: Card) -> None:
        """Any card will do."""
