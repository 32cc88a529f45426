"""The errors that the pack raises on purpose. Each message names the cause and the fix."""


class TacitError(Exception):
    """Base of the pack's own errors."""


class InputError(TacitError):
    """A file, tensor or argument that cannot be used."""


class UnknownVAEError(InputError):
    """Weights that are not those of a VAE family that the engine runs."""


class BudgetError(InputError):
    """A memory budget in which a decode cannot run."""


class RouteError(TacitError):
    """A route that cannot serve this machine or this problem."""


class UnsuitedRouteError(RouteError):
    """A route that is not meant for this card, dtype or problem. Nothing is broken."""


class DecodeError(TacitError):
    """A decode that started and could not finish."""


class OutOfMemoryError(DecodeError):
    """A decode that did not fit on its device."""


class DeadContextError(TacitError, RuntimeError):
    """A CUDA error after which nothing runs on the card."""


def first_line(error: BaseException) -> str:
    """torch and CUDA follow it with paragraphs of general advice."""
    return str(error).strip().partition("\n")[0]
