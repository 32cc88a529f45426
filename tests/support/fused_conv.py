"""Checks one fused convolution against torch's conv3d in float64."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from comfyui_tacit.kernels.conv.arithmetic import DIRECT
from comfyui_tacit.kernels.conv.layer import TINY, ConvLayer, ConvOutput, ConvWeights, new_output
from comfyui_tacit.kernels.conv.method import ConvCall
from comfyui_tacit.kernels.conv.problem import PADDING_MODES
from comfyui_tacit.kernels.layout.frames import new_frame, zero_padding

from .checks import assert_within_rounding, by_winograd, on_route, poisoned_allocations


def expected_frames(layer, weights, history, frames, residuals):
    clip = torch.stack(history + frames).double().permute(3, 0, 1, 2)
    if layer.upsample:
        clip = clip.repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)
    for axis in (2, 3):
        # torch refuses to reflect a single pixel.
        mode = {"zeros": "constant", "reflect": "reflect" if clip.shape[axis] > 1 else "replicate"}
        behind = (layer.space_taps - 1) // 2
        sides = [0, 0] * (3 - axis) + [behind * layer.pads_in_front, behind] + [0, 0] * (axis - 2)
        clip = F.pad(clip, sides, mode.get(layer.padding_mode, layer.padding_mode))
    clip = F.pad(clip, (0,) * 4 + (layer.time_taps - 1 - len(history), 0))
    raw = F.conv3d(
        clip[None], weights.weight.double(), weights.bias.double(), (layer.time_stride, layer.stride, layer.stride)
    )[0]
    raw = raw.unflatten(0, (layer.frame_split, layer.pixel_split, layer.pixel_split, -1))
    raw = raw.permute(4, 0, 5, 1, 6, 2, 3).flatten(4, 5).flatten(2, 3).flatten(0, 1)
    if residuals:
        raw = raw + torch.stack(residuals)
    normed = raw / (raw.square().sum(-1, keepdim=True) + layer.epsilon).sqrt() * weights.affine[0] + weights.affine[1]
    return raw, F.silu(normed) if layer.silu else normed


def in_kernel_layout(frame):
    copy = new_frame(frame.shape, frame).copy_(frame)
    zero_padding(copy)
    return copy


def random_problem(route, layer, size, history, frames, with_residual):
    generator = torch.Generator(route.device).manual_seed(0)

    def noise(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator, device=route.device) * scale).to(route.dtype)

    filters, kernel = layer.filters, (layer.time_taps, layer.space_taps, layer.space_taps)
    fan_in = layer.in_channels * layer.time_taps * layer.space_taps**2
    gain = 1 + noise(layer.out_channels, scale=0.2).float()
    shift = noise(layer.out_channels, scale=0 if layer.zero_shift else 0.2).float()
    weights = ConvWeights(
        noise(filters, layer.in_channels, *kernel, scale=fan_in**-0.5).float(),
        noise(filters).float(),
        torch.stack([gain * layer.out_channels**0.5, shift]),
    )
    inputs = [in_kernel_layout(noise(*size, layer.in_channels)) for _ in range(history + frames)]
    count = len(range(frames)[:: layer.time_stride]) * layer.frame_split if with_residual else 0
    residuals = [noise(*layer.output_shape(*size)) for _ in range(count)]
    return weights, inputs[:history], inputs[history:], residuals


def check(
    route,
    layer,
    size,
    history,
    frames,
    with_residual,
    in_place=False,
    part=None,
    winograd=None,
    arithmetic=DIRECT,
    first_row=0,
    ends_pair=False,
    square=(0, 0),
    band_bytes=2**29,
):
    """`part` is the rows and columns of the output that are made, before any upsampling.

    `winograd` is what gives the method of a layer that takes Winograd in either form.
    """
    weights, earlier, inputs, residuals = random_problem(route, layer, size, history, frames, with_residual)
    raw, normed = expected_frames(layer, weights, earlier, inputs, residuals)
    rows, columns = part or (range(side // layer.stride) for side in size)
    crop = (..., *(slice(span.start * layer.scale, span.stop * layer.scale) for span in (rows, columns)), slice(None))
    raw, normed = raw[crop], normed[crop]
    chooser = winograd or route
    method = chooser.method(layer) if arithmetic == DIRECT else chooser.method(layer, arithmetic)
    if arithmetic.fp16_operands:
        earlier, inputs = ([in_kernel_layout(x.half()).view(route.dtype) for x in part] for part in (earlier, inputs))
    packed = method.pack(weights)
    assert all(part.nbytes <= size for part, size in zip(packed.weights, method.packed_bytes, strict=True))
    with by_winograd(route.name) if winograd else on_route(route.name), poisoned_allocations():
        residuals = [in_kernel_layout(frame[crop]) for frame in residuals]
        output = new_output(
            layer, [frame[: len(rows) * layer.stride, : len(columns) * layer.stride] for frame in inputs]
        )
        if in_place and residuals:
            output = ConvOutput(residuals, output.normed) if layer.keeps_raw else ConvOutput([], residuals)
        scratch = None
        if winograd:
            size = method.winograd_bytes(len(rows), len(columns), frames, layer.time_taps, band_bytes)
            scratch = torch.empty(size // 2, dtype=torch.float16, device=route.device).view(torch.uint8)
        corner = rows.start * layer.stride, columns.start * layer.stride
        place = first_row, None, ends_pair, square
        packed.convolve(ConvCall(earlier, inputs, residuals, output, corner, scratch, *place))

    assert (len(output.raw), len(output.normed)) == (len(raw) * layer.keeps_raw, len(raw) * layer.norm)
    # Winograd amplifies three roundings to fp16 tenfold in a tile's corners, and the worst of millions is at 6 sigma.
    extra = 12 * torch.finfo(torch.float16).eps / torch.finfo(route.dtype).eps if winograd else 0
    # Pairs round both operands once more, and in fp16 each sum of a chain.
    pair_rounding = torch.finfo(arithmetic.operand_dtype(route.dtype)).eps * arithmetic.has_pairs
    extra += 2 * pair_rounding / torch.finfo(route.dtype).eps
    if layer.keeps_raw:
        rounding = (torch.float32, 2) if layer.float_output and not pair_rounding else (route.dtype, 1 + extra)
        assert_within_rounding(torch.stack(output.raw), raw, *rounding)
    if layer.norm:
        stored = torch.stack(output.normed).view(torch.float16 if layer.fp16_normed else route.dtype)
        assert_within_rounding(stored, normed, route.dtype, roundings=2 * (1 + extra))


@st.composite
def layers(draw, most_in, most_out):
    in_channels, time_taps = draw(st.integers(1, most_in)), draw(st.integers(1, 3))
    kind = draw(st.sampled_from(["plain", "plain", "upsample", "split", "split", "head"]))
    padding_mode = "zeros" if kind == "upsample" else draw(st.sampled_from(PADDING_MODES))
    if kind == "head":
        out_channels = draw(st.integers(1, 12) | st.just(48))
        return ConvLayer(in_channels, out_channels, time_taps, 3, float_output=True, padding_mode=padding_mode)
    keeps_raw, norm = draw(st.sampled_from([(True, False), (True, True), (False, True)]))
    frame_split, pixel_split = draw(st.sampled_from([(2, 1), (1, 2), (2, 2)])) if kind == "split" else (1, 1)
    return ConvLayer(
        in_channels,
        draw(st.integers(4, most_out // pixel_split)),
        time_taps,
        space_taps=3 if kind == "upsample" else draw(st.sampled_from([1, 3, 3])),
        upsample=kind == "upsample",
        frame_split=frame_split,
        keeps_raw=keeps_raw,
        norm=norm,
        silu=draw(st.booleans()),
        pixel_split=pixel_split,
        padding_mode=padding_mode,
        epsilon=draw(st.sampled_from([TINY, 30.0])),
        zero_shift=draw(st.booleans()),
    )


@st.composite
def strided_layers(draw, most_in, most_out, padding_modes):
    stride, time_stride = draw(st.sampled_from([(2, 1), (1, 2), (2, 2)]))
    return ConvLayer(
        draw(st.integers(1, most_in)),
        draw(st.integers(4, most_out)),
        time_taps=draw(st.integers(1, 3)),
        space_taps=draw(st.sampled_from([stride, 3])),
        norm=draw(st.booleans()),
        padding_mode=draw(st.sampled_from(padding_modes)),
        stride=stride,
        time_stride=time_stride,
        pads_in_front=stride == 1 or draw(st.booleans()),
    )
