"""Runs every kernel of one route on small, odd shapes. test_sanitizer.py runs this under compute-sanitizer."""

import itertools
import time
from dataclasses import replace

import torch

from comfyui_tacit import conv3d
from comfyui_tacit.benchmarks.seeded.weights import seeded_wan21, seeded_wan22
from comfyui_tacit.kernels.conv.arithmetic import Arithmetic
from comfyui_tacit.kernels.conv.layer import ConvLayer, ConvWeights, new_output
from comfyui_tacit.kernels.conv.method import ConvCall
from comfyui_tacit.kernels.conv.pixel_patches import Patches
from comfyui_tacit.kernels.conv.problem import Axis, problem_of
from comfyui_tacit.kernels.conv.winograd import serves
from comfyui_tacit.kernels.conv.winograd_transforms import ALONG_TIME, WIDE_ALONG_TIME
from comfyui_tacit.kernels.gemm.routes import GEMM_ROUTES, trusted_gemm
from comfyui_tacit.kernels.layout.frames import RUN, round_up
from comfyui_tacit.kernels.routes import open_route, trusted_winograd
from comfyui_tacit.kernels.runtime.launch import launch_counts
from comfyui_tacit.vae.engine.pool import Pool
from comfyui_tacit.vae.families import wan21
from comfyui_tacit.vae.planner.slots import slot_size

from .checks import in_tiles_of
from .encoders import GROUP_NORM_ENCODERS, NARROW_ENCODERS, pixels_for
from .models import EVERY_LTX_BLOCK, NARROW_DECODERS, NARROW_HUNYUAN_15, latent_for, latent_of, model_of, seeded_model
from .plans import Layout, cuts_of, planned_as
from .routes import as_card

GPU = torch.device("cuda", 0)
CONVOLUTIONS = [
    ((2, 5, 3, 19, 21), (7, 5, 3, 3, 3), {"padding": 1}),
    ((1, 66, 2, 17, 35), (200, 33, 2, 3, 3), {"padding": ((2, 0), (1, 2), (0, 3)), "groups": 2}),
    ((2, 24, 4, 9, 13), (104, 24, 2, 2, 5), {"stride": (2, 1, 3), "dilation": (1, 2, 1), "padding": (3, 1, 2)}),
    ((1, 16, 3, 5, 7), (192, 16, 3, 3, 3), {"padding": 2, "padding_mode": "reflect"}),
    ((1, 9, 1, 1, 1), (3, 3, 3, 3, 3), {"padding": 1, "groups": 3, "padding_mode": "replicate"}),
]
SPLITTING_LAYERS = [
    ConvLayer(1, 24, 3, 3, frame_split=2, pixel_split=2, norm=True, padding_mode="reflect"),
    ConvLayer(1, 48, 3, 3, float_output=True, padding_mode="replicate"),
]
STRIDED_LAYERS = [
    ConvLayer(1, 96, 3, 3, norm=True, stride=2, time_stride=2, pads_in_front=False),
    ConvLayer(1, 40, 2, 2, stride=2, time_stride=2),
]
GEFORCES = {"sm80": "RTX 4090", "sm75": "RTX 2060"}
# (items, rows, columns, depth)
PRODUCTS = [(1, 1, 1, 1), (2, 131, 9, 77), (1, 33, 264, 328)]


def take_apart(pool, size, shape, dtype, dense=False, take=Pool.take):
    """Within the pool's one block, a stray access would land in the next frame and go unseen."""
    own = slot_size(shape, dtype, dense)
    return take(Pool({own: 1}, GPU), own, shape, dtype, dense)


def encode_every_family(route, dtype):
    for family in NARROW_ENCODERS.values():
        model = seeded_model(family, GPU, dtype)
        model.encode(pixels_for(model, 1, 1, 1), route=route)
        with planned_as(Layout((cuts_of(family)[0],), ((2, 2), (1, 1)), window=2)):
            model.encode(pixels_for(model, 3, 3, 5, repeats=[2, 3]), route=route)


def decode_every_family(route, dtype):
    # The first is just too wide for the route to fuse every norm.
    for width, channels, size in [(56 if route == "sm90" else 32, 3, (2, 1, 3)), (12, 4, (2, 3, 5))]:
        model_of(seeded_wan21(width, channels), GPU, dtype).decode(latent_of(*size), route=route)
    # 576x352x33, whose sides are multiples of 16 but not of 32; then tiles and windows.
    model = model_of(seeded_wan22(256 if route == "sm90" else 16), GPU, dtype)
    model.decode(latent_of(9, 22, 36, channels=48), route=route)
    with planned_as(Layout((cuts_of(model.description)[1],), ((1, 1), (2, 2)), window=3)):
        model.decode(latent_of(2, 17, 19, channels=48), route=route)
    for family in (EVERY_LTX_BLOCK, NARROW_HUNYUAN_15):
        model = seeded_model(family, GPU, dtype)
        model.decode(latent_for(model, 1, 1, 1), route=route)
        with planned_as(Layout((cuts_of(family)[1],), ((1, 1), (2, 2)), window=3)):
            model.decode(latent_for(model, 2, 5, 9), route=route)


def run_each_kind_of_layer(route, dtype, noise):
    """A race shows within one block, and racecheck is far too slow for whole decodes on simt."""
    kinds = (*wan21.describe().layers, *SPLITTING_LAYERS, *STRIDED_LAYERS)
    layers = {replace(layer, in_channels=72 if route == "sm90" else 40) for layer in kinds}
    kernels = open_route(route, GPU, dtype, layers)
    for layer in layers:
        filters, taps = layer.filters, layer.space_taps
        weight = noise(filters, layer.in_channels, layer.time_taps, taps, taps)
        weights = ConvWeights(weight, noise(filters).float(), noise(2, layer.out_channels).float())
        frames = [noise(3, 5, layer.in_channels)]
        call = ConvCall(frames * (layer.time_taps - 1), frames, [], new_output(layer, frames))
        kernels.method(layer).pack(weights).convolve(call)
        if kernels.tensor_cores and serves(layer):
            method = trusted_winograd(kernels).method(layer)
            scratch = torch.empty(method.winograd_bytes(3, 5, 1, layer.time_taps), dtype=torch.uint8, device=GPU)
            method.pack(weights).convolve(call._replace(workspace=scratch))
    if kernels.tensor_cores:
        run_winograd_along_time(trusted_winograd(kernels), noise)


def run_winograd_along_time(winograd, noise):
    # Only sm90 has wide tiles.
    for (channels, length), wide in itertools.product(
        [(36, 3), (176, 8), (200, 4)], {False, winograd.route.has_squares}
    ):
        layer, frames = ConvLayer(8, channels, 3, 3, norm=True), [noise(13, 7, 8)] * length
        weights = ConvWeights(noise(channels, 8, 3, 3, 3), noise(channels).float(), noise(2, channels).float())
        method = winograd.method(layer, Arithmetic(fp16_operands=wide))
        scratch = torch.empty(method.winograd_bytes(13, 7, length, 3), dtype=torch.uint8, device=GPU)
        call = ConvCall(frames[:1], frames, [], new_output(layer, frames), workspace=scratch)
        with in_tiles_of(WIDE_ALONG_TIME if wide else ALONG_TIME):
            method.pack(weights).convolve(call)


def run_group_norms_and_attention(route, dtype, noise, with_decodes):
    layers = [ConvLayer(8, channels, 1, 1, norm=True, norm_groups=32) for channels in (96, 1024)]
    kernels = open_route(route, GPU, dtype, layers)
    for layer, size in zip(layers, [(259, 3), (2, 37)], strict=True):
        weights = noise(layer.filters, 8, 1, 1, 1), noise(layer.filters).float(), noise(2, layer.filters).float()
        frames = [noise(*size, 8)] * 2
        kernels.method(layer).pack(ConvWeights(*weights)).convolve(ConvCall([], frames, [], new_output(layer, frames)))
    for attention in filter(None, map(kernels.fused_attention, (384, 640, 1152))):
        attention.attend([noise(259, 3 * attention.channels).chunk(3, dim=1)], [noise(259, attention.channels)])
    for family in (NARROW_DECODERS["SeedVR2"], GROUP_NORM_ENCODERS["Flux 2"]) if with_decodes else ():
        model = seeded_model(family, GPU, dtype)
        run, given = (model.encode, pixels_for) if family.encodes else (model.decode, latent_for)
        with planned_as(Layout((cuts_of(family)[0],), ((2, 1), (2, 1)))):
            run(given(model, 2, 3, 5), route=route)


def run_row_pairs(route, dtype, noise, with_decodes):
    kernels = open_route(route, GPU, dtype, [])
    layers = [ConvLayer(40, channels, 3, 3, norm=True) for channels in (24, 64, 96)]
    for layer, fits_fp16 in itertools.product([*layers, *SPLITTING_LAYERS], (True, False)):
        method = kernels.method(layer, kernels.fastest_arithmetic(problem_of(layer), fits_fp16))
        weights = noise(layer.filters, layer.in_channels, 3, 3, 3), noise(layer.filters), noise(2, layer.out_channels)
        frames = [noise(16, 5, round_up(layer.in_channels, RUN))[..., : layer.in_channels]]
        packed = method.pack(ConvWeights(*(part.float() for part in weights)))
        packed.convolve(ConvCall(frames * 2, frames, [], new_output(layer, frames), first_row=1))
    for x_shape, weight_shape, options in CONVOLUTIONS:
        conv3d(noise(*x_shape), noise(*weight_shape), **options, route=route, algorithm="auto")
    if with_decodes:
        decode_every_family(route, dtype)


def run_frame_pairs(dtype, noise):
    """A frame alone at each end, and a pair between them."""
    kernels = open_route("sm90", GPU, dtype, [])
    for channels, mode in [(96, "zeros"), (128, "replicate"), (160, "reflect"), (192, "zeros")]:
        layer = ConvLayer(40, channels, 3, 3, norm=True, padding_mode=mode, frame_split=1 + (channels == 160))
        method = kernels.method(layer, kernels.fastest_arithmetic(problem_of(layer), fits_fp16=True))
        weights = noise(layer.filters, 40, 3, 3, 3), noise(layer.filters), noise(2, channels)
        frames = [noise(9, 5, 40) for _ in range(4)]
        history, output = frames[:2] * (mode != "zeros"), new_output(layer, frames)
        residuals = [noise(9, 5, channels) for _ in output.raw]
        packed = method.pack(ConvWeights(*(part.float() for part in weights)))
        packed.convolve(ConvCall(history, frames, residuals, output, ends_pair=True))


def run_box_sums(dtype, noise):
    kernels, layer = open_route("sm90", GPU, dtype, []), ConvLayer(72, 200, 1, 3, upsample=True, norm=True)
    weights = noise(200, 72, 1, 3, 3), noise(200), noise(2, 200)
    packed = kernels.method(layer, kernels.fastest_upsampling(layer)).pack(ConvWeights(*(x.float() for x in weights)))
    frames = [noise(9, 5, 72)]
    workspace = torch.empty(packed.method.workspace_bytes(9, 5), dtype=torch.uint8, device=GPU)
    packed.convolve(ConvCall([], frames, [noise(9, 5, 400)], new_output(layer, frames), workspace=workspace))


def run_squares(dtype, noise):
    """They overhang the frame on all four sides."""
    kernels, layer = open_route("sm90", GPU, dtype, []), ConvLayer(72, 200, 3, 3, norm=True, padding_mode="reflect")
    weights = noise(200, 72, 3, 3, 3), noise(200), noise(2, 200)
    method = kernels.method(layer, Arithmetic(fp16_operands=True, squares=True))
    frames, workspace = [noise(7, 4, 72)] * 2, torch.empty(method.workspace_bytes(7, 4), dtype=torch.uint8, device=GPU)
    call = ConvCall(frames, frames, [noise(7, 4, 200)] * 2, new_output(layer, frames), workspace=workspace)
    method.pack(ConvWeights(*(x.float() for x in weights))).convolve(call._replace(square=(1, 2)))


def run(route, tool):
    dtype = GEMM_ROUTES[route].dtypes[0]

    def noise(*shape):
        return torch.randn(shape).to(GPU, dtype)

    def stage(name):
        torch.cuda.synchronize()
        print(f"{name} done at {time.process_time():.0f} s", flush=True)

    if tool == "memcheck":
        Pool.take = take_apart
        decode_every_family(route, dtype)
        encode_every_family(route, dtype)
    run_each_kind_of_layer(route, dtype, noise)
    open_route(route, GPU, dtype, []).enlarge(noise(4, 7, 24)[1:, 2:], noise(6, 10, 16)[..., :12])
    patches = Patches(Axis(5, 5, 3, padding=1), Axis(7, 7, 3, padding=1), "replicate", 2, -1)
    open_route(route, GPU, dtype, []).gather_patches(noise(5, 7, 3).float(), patches, noise(5, 7, 32)[..., :27])
    run_group_norms_and_attention(route, dtype, noise, with_decodes=tool == "memcheck")
    stage("layers")
    # The output's layout changes nothing in shared memory.
    layouts = [torch.contiguous_format, *[torch.channels_last_3d] * (tool == "memcheck")]
    for x_shape, weight_shape, options in CONVOLUTIONS:
        options = options | {"padding_mode": "zeros"} if route == "sm90" else options
        for layout in layouts:
            x = noise(*x_shape).contiguous(memory_format=layout)
            conv3d(x, noise(*weight_shape), noise(weight_shape[0]), **options, route=route)
    stage("convolutions")
    for items, rows, columns, depth in PRODUCTS:
        for b in (noise(items, depth, columns), noise(items, columns, depth).mT):
            trusted_gemm(route, GPU, dtype).product(noise(items, rows, depth), b, noise(columns))
    stage("products")
    if route == "sm90":
        run_frame_pairs(dtype, noise)
        run_box_sums(dtype, noise)
        run_squares(dtype, noise)
        stage("frame pairs, box sums and squares")
    if route in GEFORCES:
        with as_card(GEFORCES[route]):
            run_row_pairs(route, dtype, noise, with_decodes=tool == "memcheck")
        stage("row pairs")
    print("launched", *sorted(launch_counts))
