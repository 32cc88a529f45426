"""What the nodes' declarations share."""

from ..kernels.routes import ROUTE_NAMES

CATEGORY = "Tacit"

ROUTE_INPUT = (
    list(ROUTE_NAMES),
    {
        "default": "auto",
        "tooltip": "Leave on auto: it takes the fastest route that works on this machine. "
        "sm90 forces the kernels for H100 and H200 cards, and torch forces plain PyTorch.",
    },
)
