"""What a caller may choose about a decode."""

from typing import NamedTuple

from ..kernels.algorithms import check_algorithm
from ..kernels.routes import check_route_name
from .engine.noise import check_seed


class Options(NamedTuple):
    route: str = "auto"
    budget: int | None = None
    """In bytes of device memory. None takes what is free."""
    seed: int = 0
    algorithm: str = "auto"

    def check(self) -> None:
        """All but the budget, whose minimum depends on the latent."""
        check_seed(self.seed)
        check_algorithm(self.algorithm)
        check_route_name(self.route)
