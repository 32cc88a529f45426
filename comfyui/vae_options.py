"""The optional inputs that the nodes which run a VAE share."""

from typing import Any

from ..kernels.algorithms import check_algorithm
from ..vae.budget import from_gibibytes
from ..vae.options import Options
from .inputs import ALGORITHM_INPUT, BUDGET_INPUT, DECODER_SEED_INPUT, ROUTE_INPUT

DECODE_INPUTS = {
    "route": ROUTE_INPUT,
    "vram_budget": BUDGET_INPUT,
    # The browser would give an input called `seed` a new value after each run.
    "decoder_seed": DECODER_SEED_INPUT,
    "algorithm": ALGORITHM_INPUT,
}


def options_from_inputs(route: str, vram_budget: float, decoder_seed: int, algorithm: str) -> Options:
    check_algorithm(algorithm)
    return Options(route, from_gibibytes(vram_budget), decoder_seed, algorithm, budget_widget="vram_budget")


def inheriting(options: Options, vae: Any) -> Options:
    """A budget, seed or algorithm left at its default is that of the TacitAccelerateVAE which `vae` came from."""
    earlier = getattr(vae, "tacit_options", options)
    if options.budget is None and earlier.budget is not None:
        options = options._replace(budget=earlier.budget, budget_widget=earlier.budget_widget)
    # Graphs that were saved while direct was the default have it in their decode nodes, and rely on getting winograd.
    inherits = options.algorithm == "auto" or (options.algorithm, earlier.algorithm) == ("direct", "winograd")
    algorithm = earlier.algorithm if inherits else options.algorithm
    return options._replace(seed=options.seed or earlier.seed, algorithm=algorithm)
