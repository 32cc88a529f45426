"""A border around a frame, in torch."""

import torch
import torch.nn.functional as F


def padded(frame: torch.Tensor, depth: int, mode: str) -> torch.Tensor:
    """Of (H, W, C). torch's own padding refuses to reflect a side of one pixel, and may leave channels-last."""
    if not depth:
        return frame
    if mode == "zeros":
        return F.pad(frame, (0, 0, *[depth] * 4))

    def sources(side: int) -> torch.Tensor:
        positions = torch.arange(-depth, side + depth, device=frame.device)
        edge = positions.clamp(0, side - 1)
        return (2 * edge - positions).clamp(0, side - 1) if mode == "reflect" else edge

    rows, columns = map(sources, frame.shape[:2])
    return frame[rows[:, None], columns]
