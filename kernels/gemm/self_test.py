"""A matrix product's check against a known answer."""

from ..runtime.trust import check_none_wrong, trit_source
from .route import GemmRoute


def check_known_product(route: GemmRoute) -> None:
    """Raise RouteError unless `route` multiplies correctly, with B stored either way."""
    trits = trit_source(route)
    a, b, bias = trits(2, 35, 136), trits(2, 136, 40), trits(40)
    expected = a @ b + bias
    a, b, bias = (operand.to(route.dtype).to(route.device) for operand in (a, b, bias))
    for stored in (b, b.mT.contiguous().mT):
        check_none_wrong(route.product(a, stored, bias).cpu() != expected)
