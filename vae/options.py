"""What a caller may choose about a decode or an encode."""

from typing import NamedTuple

from ..kernels.algorithms import check_algorithm
from ..kernels.routes import check_route_name
from .engine.noise import check_seed
from .latent import check_latent_format


class Options(NamedTuple):
    route: str = "auto"
    budget: int | None = None
    """In bytes of device memory. None takes what is free."""
    seed: int = 0
    algorithm: str = "auto"
    latent_format: str = "comfyui"
    budget_widget: str = ""
    """What a node's user knows the budget as. Such a budget was typed in GiB."""

    def check(self) -> None:
        """All but the budget, whose minimum depends on the size of the frames."""
        check_seed(self.seed)
        check_algorithm(self.algorithm)
        check_route_name(self.route)
        check_latent_format(self.latent_format)
