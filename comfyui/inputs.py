"""What the nodes' declarations share."""

from ..kernels.algorithms import ALGORITHMS
from ..kernels.gemm.router import GEMM_ROUTE_NAMES
from ..kernels.routes import ROUTE_NAMES

CATEGORY = "Tacit"

TENSOR = "TENSOR"
"""The type of a link that carries a bare torch tensor."""

REPORT_TOOLTIP = "A description of what was done. Wire it to Preview as Text."

ROUTE_INPUT = (
    list(ROUTE_NAMES),
    {
        "default": "auto",
        "tooltip": "Leave on auto: it takes the fastest route that works on this machine. The others force a route, "
        "and fail if it cannot run. sm90: H100 and H200. sm80: RTX 30, 40 and 50, A100, B200. sm75: RTX 20, in fp16. "
        "simt: any NVIDIA card, without tensor cores. torch: plain PyTorch, on any device.",
    },
)

BUDGET_INPUT = (
    "FLOAT",
    {
        "default": 0.0,
        "min": 0.0,
        "max": 1024.0,
        "step": 0.01,  # The browser keeps as many decimals as the step has, whatever `round` says.
        "tooltip": "The most VRAM to work in, in GiB. Leave at 0 to go as fast as the card allows. A small budget is "
        "slower, and lets the diffusion model stay loaded. The picture is the same at any budget.",
    },
)

DECODER_SEED_INPUT = (
    "INT",
    {
        "default": 0,
        "min": 0,
        "max": 2**64 - 1,
        "tooltip": "Some LTX VAEs add noise as they decode. The same seed gives the same noise, and so the same "
        "picture. It has no effect on any other VAE.",
    },
)

ALGORITHM_INPUT = (
    list(ALGORITHMS),
    {
        "default": "auto",
        "tooltip": "Leave on auto: it takes the fastest arithmetic for this card that errs no more than stock does in "
        "16 bits. direct sums every product in fp32, which is slower on GeForce cards. Both give the same picture at "
        "any budget. winograd is faster than direct on wide VAEs such as Wan 2.2. It takes more VRAM, has more "
        "rounding error (in fp16, more than stock), and its last bits depend on the budget and on free VRAM.",
    },
)

GEMM_ROUTE_INPUT = (
    list(GEMM_ROUTE_NAMES),
    {
        "default": "auto",
        "tooltip": "Leave on auto: it uses cuBLAS where that works, padded where that pays, and goes around it where "
        "it fails. The others force a route, and fail if it cannot run. sm90, sm80, sm75: Tacit's tensor-core kernels, "
        "for fp16 and bf16. simt: its kernel for any NVIDIA card. torch: cuBLAS as it is. padded: cuBLAS, aligned.",
    },
)


def always_changed() -> float:
    """For IS_CHANGED. It must be a new NaN each time: the host takes `math.nan` for equal to itself."""
    return float("nan")
