"""An encoder's first load, on every route, against torch's unfold."""

import pytest
import torch
import torch.nn.functional as F

from comfyui_tacit.kernels.conv.pixel_patches import Patches
from comfyui_tacit.kernels.conv.problem import Axis
from comfyui_tacit.kernels.layout.frames import new_frame, with_padding
from comfyui_tacit.kernels.runtime.launch import launch_counts

from support.checks import poisoned_allocations
from support.routes import WAYS, opened


@pytest.mark.parametrize(
    ("side", "stride", "channels", "mode"),
    [(3, 1, 3, "zeros"), (3, 1, 4, "replicate"), (2, 2, 3, "zeros"), (4, 4, 3, "reflect")],
)
@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_every_bit_is_what_torch_gives(way, side, stride, channels, mode):
    picture = torch.rand(12, 76, channels, generator=torch.Generator().manual_seed(0))
    margin = (side - stride) // 2
    image = F.pad((2 * picture - 1).permute(2, 0, 1), [margin] * 4, "constant" if mode == "zeros" else mode)
    expected = F.unfold(image.mT, side, stride=stride).T.view(76 // stride, 12 // stride, -1).transpose(0, 1)

    y, x = (Axis(length, length // stride, side, stride, padding=margin) for length in picture.shape[:2])
    route, before = opened(way, []), launch_counts["pixel_patches"]
    with poisoned_allocations():
        frame = new_frame(expected.shape, torch.empty(0, dtype=way.dtype, device=way.device))
        route.gather_patches(picture.to(way.device), Patches(y, x, mode, 2, -1), frame)
    assert launch_counts["pixel_patches"] - before == (way.name != "torch")
    assert torch.equal(frame.cpu(), expected.to(way.dtype))
    assert not with_padding(frame)[..., frame.shape[2] :].any()
