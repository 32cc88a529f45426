"""Finds the stretch of zeros that an unfinished download leaves in a file of the full length."""

from collections.abc import Mapping

import torch

_BLOCK, _FEWEST_VALUES, _FEWEST_STRAYS = 1024, 16, 8
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _has_gap(key: str, weight: torch.Tensor) -> bool:
    """A sound VAE may have some channels of zeros, but a gap does not keep to channels."""
    # Weights that decayed to nothing keep their signs, so it is the bits that count.
    bits = weight.detach().reshape(-1).view(_BITS[weight.element_size()])
    block = min(_BLOCK, len(bits))
    blocks = bits[: len(bits) // block * block].view(-1, block)
    suspects = (blocks[:, 0] == 0).nonzero()[:, 0]
    starts = (block * suspects[~blocks[suspects].any(1)]).tolist()
    if not starts:
        return False
    zeros = (bits == 0).view(len(weight), -1)
    if zeros.all():
        return "proj" not in key  # Attention's last layer starts its training so, and may never have left it.
    empty_rows = zeros.all(1, keepdim=True)
    if 4 * empty_rows.sum() > len(weight):
        return True
    strays = (zeros & ~empty_rows & ~zeros.all(0)).view(-1)
    return any(strays[max(0, start - block) : start + 2 * block].sum() >= _FEWEST_STRAYS for start in starts)


def zero_gap_in(weights: Mapping[str, torch.Tensor]) -> str | None:
    """A sentence that completes the VAE's name, if there is a gap. Biases and statistics may well be all zero."""
    for key, weight in weights.items():
        if key.endswith(("weight", "gamma")) and weight.numel() >= _FEWEST_VALUES and _has_gap(key, weight):
            return f"has a stretch of zeros in {key}, as an unfinished download does. Download or copy it again."
    return None
