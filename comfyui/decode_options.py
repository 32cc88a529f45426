"""The optional inputs that the three decode nodes share."""

from typing import Any, NamedTuple

from ..vae.budget import from_gibibytes
from ..vae.engine.algorithms import check_algorithm
from ..vae.engine.model import Model
from ..vae.job import Job
from .inputs import ALGORITHM_INPUT, BUDGET_INPUT, DECODER_SEED_INPUT, ROUTE_INPUT

DECODE_INPUTS = {
    "route": ROUTE_INPUT,
    "vram_budget": BUDGET_INPUT,
    # The browser would give an input called `seed` a new value after each run.
    "decoder_seed": DECODER_SEED_INPUT,
    "algorithm": ALGORITHM_INPUT,
}


class DecodeOptions(NamedTuple):
    route: str = "auto"
    budget: int | None = None
    seed: int = 0
    algorithm: str = "direct"

    @classmethod
    def from_inputs(cls, route: str, vram_budget: float, decoder_seed: int, algorithm: str) -> "DecodeOptions":
        check_algorithm(algorithm)
        return cls(route, from_gibibytes(vram_budget), decoder_seed, algorithm)

    def inheriting(self, vae: Any) -> "DecodeOptions":
        """A budget, seed or algorithm left at its default is that of the TacitAccelerateVAE which `vae` came from."""
        earlier = getattr(vae, "tacit_options", self)
        budget = earlier.budget if self.budget is None else self.budget
        algorithm = earlier.algorithm if self.algorithm == "direct" else self.algorithm
        return self._replace(budget=budget, seed=self.seed or earlier.seed, algorithm=algorithm)

    def job(self, model: Model, latent: Any, unit_range: bool = True) -> Job:
        return Job(
            model, latent, self.route, self.budget, unit_range=unit_range, seed=self.seed, algorithm=self.algorithm
        )
