"""What `encode` returns. The engine gives the mean, and the variance costs a second pass, which few callers need."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

_NEEDING_THE_VARIANCE = ("parameters", "logvar", "std", "var")


class Posterior(DiagonalGaussianDistribution):
    def __init__(self, mean: torch.Tensor, log_variance: Callable[[], torch.Tensor]) -> None:
        self.mean, self.deterministic, self._log_variance = mean, False, log_variance

    def __getattr__(self, name: str) -> Any:
        if name not in _NEEDING_THE_VARIANCE or "_log_variance" not in vars(self):
            raise AttributeError(name)
        super().__init__(torch.cat([self.mean, self._log_variance()], dim=1), self.deterministic)
        del self._log_variance  # It holds the pixels.
        return vars(self)[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return DiagonalGaussianDistribution, (self.parameters, self.deterministic)
