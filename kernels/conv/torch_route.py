"""The convolution in plain torch: the kernels' twin, and the route on devices that they do not serve."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from ...errors import first_line
from ...log import warn_once
from ..gemm.failures import Kind, first_served
from ..layout.enlarge import enlarge_in_torch
from ..layout.frames import bytes_of
from ..layout.padded import padded
from ..runtime.cuda_errors import is_cudnn_fault
from ..runtime.launch import launch_counts
from .group_norm import group_norm_in_torch
from .layer import TINY, ConvLayer, ConvWeights
from .method import Blocks, ConvCall, Method, PackedLayer
from .pixel_patches import Patches, gather_patches_in_torch
from .unfolded import convolve_unfolded


def has_cudnn() -> bool:
    """Without it, torch builds an im2col buffer and multiplies it with cuBLAS."""
    return bool(torch.backends.cudnn.enabled and torch.backends.cudnn.is_available())


def convolution_kind(x: torch.Tensor) -> Kind:
    return Kind(x.device, x.dtype, "convolutions", ("with cuDNN",) if has_cudnn() else ())


def torch_convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> torch.Tensor:
    """torch's convolution, except that fp32 is not rounded to TF32 and a failing cuDNN or cuBLAS is left out."""
    cudnn = torch.backends.cudnn

    # Only this form takes the two choices for one call. The public switches are global, so they would race.
    def convolve(with_cudnn: bool) -> torch.Tensor:
        deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        return torch._convolution(
            x, weight, bias, stride, padding, dilation, transposed=False, output_padding=[0] * len(stride),
            groups=groups, benchmark=cudnn.benchmark, deterministic=deterministic, cudnn_enabled=with_cudnn,
            allow_tf32=False,
        )  # fmt: skip

    def by_torch() -> torch.Tensor:
        try:
            return convolve(cudnn.enabled)
        except RuntimeError as error:
            if not cudnn.enabled or not is_cudnn_fault(error):
                raise
            library = "MIOpen" if torch.version.hip else "cuDNN"
            warn_once(f"{library} failed ({first_line(error)}), so torch convolves without it.")
        return convolve(with_cudnn=False)

    def unfolded() -> torch.Tensor:
        return convolve_unfolded(x, weight, bias, stride, padding, dilation, groups)

    launch_counts["conv_torch"] += 1
    return first_served(convolution_kind(x), {"torch": by_torch, "unfolded": unfolded}).result


def _lengths(pixels: torch.Tensor, epsilon: float) -> torch.Tensor:
    lengths = torch.linalg.vector_norm(pixels, dim=-1, keepdim=True)
    # TINY only keeps zero from being divided by, and a clamp does that in one pass.
    return lengths.clamp_min_(TINY**0.5) if epsilon == TINY else lengths.square_().add_(epsilon).sqrt_()


def _normalise_in_place(pixels: torch.Tensor, layer: ConvLayer, affine: torch.Tensor) -> None:
    gain, shift = affine
    pixels.div_(_lengths(pixels, layer.epsilon))
    if layer.zero_shift:
        pixels.mul_(gain)
    else:
        torch.addcmul(shift, pixels, gain, out=pixels)


@dataclass(frozen=True)
class TorchRoute:
    device: torch.device
    dtype: torch.dtype
    name = "torch"
    relative_speed = 1.0

    def method(self, layer: ConvLayer) -> Method:
        return TorchMethod(layer, self.dtype)

    def prepare(self, layers: Iterable[ConvLayer]) -> None:
        """torch serves every layer as it is."""

    def enlarge(self, small: torch.Tensor, large: torch.Tensor) -> None:
        enlarge_in_torch(small, large)

    def gather_patches(self, picture: torch.Tensor, patches: Patches, frame: torch.Tensor) -> None:
        gather_patches_in_torch(picture, patches, frame)


@dataclass(frozen=True)
class TorchMethod(Method):
    layer: ConvLayer
    dtype: torch.dtype

    @property
    def _wide_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def packing(self) -> Hashable:
        return self

    @property
    def blocks(self) -> Blocks:
        return Blocks()

    @property
    def packed_bytes(self) -> tuple[int, int, int]:
        layer, wide = self.layer, bytes_of(self._wide_dtype)
        return layer.weight_count * bytes_of(self.dtype), layer.filters * wide, 2 * layer.out_channels * wide

    def pack(self, weights: ConvWeights) -> PackedLayer:
        # Time taps become input channels, so that one 2-D convolution sums them all before it rounds.
        weight = weights.weight.transpose(1, 2).flatten(1, 2).to(self.dtype, memory_format=torch.channels_last)
        wide = self._wide_dtype
        return PackedLayer(self, ConvWeights(weight, weights.bias.to(wide), weights.affine.to(wide)))

    def convolve(self, weights: ConvWeights, call: ConvCall) -> None:
        layer, (history, frames, residuals, output, corner, *_) = self.layer, call
        inputs = history + frames
        # A stride starts at the corner. Without one, the whole frame is convolved, and cropped afterwards.
        start, (top, left) = (corner, (0, 0)) if layer.stride > 1 else ((0, 0), corner)
        for index, end in enumerate(range(len(history) + 1, len(inputs) + 1, layer.time_stride)):
            sums = self._convolve_window(weights, inputs[max(0, end - layer.time_taps) : end], start)
            for target, raw in enumerate(sums.unbind(), index * layer.frame_split):
                height, width, _ = (output.raw or output.normed)[target].shape
                raw = raw.narrow(0, top * layer.scale, height).narrow(1, left * layer.scale, width)
                if residuals:
                    raw += residuals[target]
                if layer.keeps_raw:
                    output.raw[target].copy_(raw)
                if layer.norm_groups:
                    band = call.band and call.band._replace(totals=call.band.totals[target])
                    group_norm_in_torch(layer, raw, output.normed[target], weights.affine, band)
                elif layer.norm:
                    _normalise_in_place(raw, layer, weights.affine)
                    output.normed[target].copy_(F.silu(raw, inplace=True) if layer.silu else raw)
            del sums, raw

    def scratch_bytes(self, height: int, width: int, time_taps: int) -> int:
        layer = replace(self.layer, time_taps=time_taps)
        out_height, out_width, out_channels = layer.output_shape(height, width)
        # Any padding but zeros is a copy. A stride takes another, of the part that it reads.
        pixels = out_height * out_width if layer.upsample else height * width
        pixels += (height + 2) * (width + 2) * ((layer.padding_mode != "zeros") + 2 * (layer.stride > 1))
        window = pixels * layer.in_channels * layer.time_taps * bytes_of(self.dtype)
        # The sums come in the route's dtype, and are then widened.
        sum_bytes = bytes_of(self.dtype) + bytes_of(self._wide_dtype)
        sums = math.prod((out_height, out_width, out_channels, layer.frame_split)) * sum_bytes
        # At a clip's start torch copies the taps that are in use.
        return window + sums + layer.weight_count * bytes_of(self.dtype)

    def _convolve_window(
        self, weights: ConvWeights, window: list[torch.Tensor], start: tuple[int, int]
    ) -> torch.Tensor:
        """(frame_split, H, W, C)."""
        layer = self.layer
        image, padding = torch.cat(window, dim=-1) if len(window) > 1 else window[0], (layer.space_taps - 1) // 2
        if layer.padding_mode != "zeros" or layer.stride > 1:
            top, left = (first + padding - layer.leading_padding for first in start)
            image, padding = padded(image, padding, layer.padding_mode)[top:, left:], 0
        image = image[None].permute(0, 3, 1, 2)
        if layer.upsample:
            image = F.interpolate(image, scale_factor=2, mode="nearest")
        weight = weights.weight[:, -len(window) * layer.in_channels :]
        [sums] = torch_convolve(image, weight, None, (layer.stride,) * 2, (padding,) * 2, (1, 1), groups=1)
        del image
        (_, height, width), phases = sums.shape, (layer.frame_split, layer.pixel_split, layer.pixel_split, -1)
        frames = sums.new_empty(
            phases[0], height, phases[1], width, phases[2], layer.out_channels, dtype=self._wide_dtype
        )
        by_phase = frames.permute(1, 3, 0, 2, 4, 5)
        torch.add(sums.permute(1, 2, 0).unflatten(2, phases), weights.bias.view(phases), out=by_phase)
        return frames.flatten(3, 4).flatten(1, 2)
