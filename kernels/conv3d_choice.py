"""When `auto` leaves a convolution to cuDNN. `tacit bench conv3d` measures both sides of each rule."""

import torch

from .card import Card
from .problem import Problem


def why_torch_is_faster(problem: Problem, card: Card, dtype: torch.dtype) -> str | None:
    if min(problem.in_channels, problem.out_channels) < 8 and problem.groups > 1:
        return "its groups are too narrow to fill a tile"
    return None
