"""What a network's weights show about the range of its values: which layers are safe in fp16."""

from collections.abc import Sequence

import torch

from ...kernels.conv.arithmetic import FAINT, Magnitudes, fits_fp16, typical_magnitude
from ..network.description import Description
from ..network.recipes import Weights
from ..network.stage import Stage
from ..network.steps import Conv


def faint_stages(stages: Sequence[Stage], weights: Weights) -> frozenset[int]:
    """Those whose weights are so small that fp16 would lose digits of them."""

    def is_faint(stage: Stage) -> bool:
        stored = (weights[key] for filters in stage.layers for key in filters.stored)
        return any(typical_magnitude(weight) < FAINT for weight in stored if weight.ndim > 1)

    return frozenset(index for index, stage in enumerate(stages) if is_faint(stage))


def bounded_stages(description: Description, weights: Weights) -> frozenset[int]:
    """Those whose input comes from a norm that keeps it, and every chain of their sums, within fp16."""
    stages = description.stages

    def is_bounded(reader: Stage, writer: Stage) -> bool:
        assert writer.norm
        assert isinstance(reader.step, Conv)
        gain, shift = (values.float() for values in writer.norm.affine.read(weights))
        # A pixel has length sqrt(C) before its gain, and SiLU makes no value larger. After a GroupNorm that is only
        # its usual length, so a job still watches for an overflow there.
        longest = writer.out_channels**0.5 * gain.abs().max() + shift.norm()
        weight, _ = reader.step.filters.read(weights, torch.float32)
        lengths = torch.linalg.vector_norm(weight, dim=(1, 2, 3, 4))
        filters = Magnitudes(float(lengths.max()), float(lengths.median()) / weight[0].numel() ** 0.5)
        return fits_fp16(Magnitudes(float(longest), typical_magnitude(gain)), filters, time_taps=weight.shape[2])

    return frozenset(
        index for index, norm in description.norm_readers.items() if is_bounded(stages[index], stages[norm])
    )
