"""`tacit bench geforce`: the algorithm auto beside direct, at a GeForce's tensor rates.

Any other card is throttled to that ratio of rates, in a child process with its own copy of the kernels' sources.
Its memory is not slowed, so the figures say nothing about bandwidth; that is counted instead.
"""

import functools
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import InputError, TacitError
from ..kernels.conv.arithmetic import DIRECT
from ..kernels.conv.kernel_route import KernelMethod, KernelRoute
from ..kernels.conv.layer import ConvLayer, ConvWeights, new_output
from ..kernels.conv.method import ConvCall
from ..kernels.conv.problem import problem_of
from ..kernels.routes import trusted_route
from ..kernels.runtime import compiler
from ..kernels.runtime.card import CARD_VARIABLE, card_of
from ..kernels.runtime.card_table import is_geforce
from ..kernels.runtime.launch import launch_counts
from ..vae.autoencoder import Autoencoder
from ..vae.checkpoint import Checkpoint
from ..vae.devices import choose_device, choose_dtype, dtype_name
from ..vae.families import (
    autoencoder_kl,
    hunyuan15,
    hunyuan15_encoder,
    ltx,
    ltx_encoder,
    seedvr2,
    wan21,
    wan22,
    wan_encoder,
)
from ..vae.families.ltx_config import parse_config, parse_encoder_config
from ..vae.network.description import Description
from .conv3d import WAN_FRAMES, WAN_LAYERS
from .encode import SIZES
from .harness.child_command import child_command
from .harness.measure import empty_the_gpu, interleaved_ms, measured_or_noted, median_seconds
from .harness.report import Report, Row, size_label
from .harness.throttle import copy_sources, tensor_rates
from .harness.traffic import most_gigabytes_per_second
from .seeded.host_families import FAMILIES
from .seeded.weights import seeded_latent, seeded_pixels, seeded_weights


class _Clip(NamedTuple):
    family: str
    describe: Callable[[], Description]
    size: tuple[int, int, int]
    """Width, height and frames."""

    def __str__(self) -> str:
        return f"{self.family} {size_label(self.size)}" + ", encode" * self.describe().encodes


_LTX_CONFIG = FAMILIES["LTX 2.3"].config or {}
_NETWORKS: dict[str, tuple[Callable[[], Description], ...]] = {
    "Wan 2.1": (wan21.describe, wan_encoder.describe_21),
    "Wan 2.2": (wan22.describe, wan_encoder.describe_22),
    "LTX 2.3": (
        lambda: ltx.describe(parse_config(_LTX_CONFIG)),
        lambda: ltx_encoder.describe(parse_encoder_config(_LTX_CONFIG)),
    ),
    "HunyuanVideo 1.5": (hunyuan15.describe, hunyuan15_encoder.describe),
}
CLIPS = (
    *(_Clip(family, describe, SIZES[family]) for family, both in _NETWORKS.items() for describe in both),
    _Clip("Flux 1", autoencoder_kl.describe, (1024, 1024, 1)),
    _Clip("SeedVR2", seedvr2.describe, (1280, 720, 9)),
)
_EMULATED = {"sm80": "RTX 4090", "sm75": "RTX 2080 Ti"}
_RUNS, _ENOUGH_SECONDS = 3, 2
_RATIO_OF_RATES, _RATIO_TOLERANCE = 2, 0.2


def layer_call(method: KernelMethod, width: int, height: int) -> Callable[[], None]:
    layer, route = method.layer, method.route
    noise = functools.partial(torch.randn, device=route.device)
    weight = noise(layer.filters, layer.in_channels, 3, 3, 3) / (27 * layer.in_channels) ** 0.5
    packed = method.pack(ConvWeights(weight, noise(layer.filters), noise(2, layer.out_channels)))
    clip = torch.nn.functional.silu(noise(WAN_FRAMES + 2, height, width, layer.in_channels))
    frames = list(clip.to(method.arithmetic.operand_dtype(route.dtype)).view(route.dtype))
    return functools.partial(packed.convolve, ConvCall(frames[:2], frames[2:], [], new_output(layer, frames[2:])))


def _compared(seconds: dict[str, float]) -> Row:
    return {
        "direct s": seconds["direct"],
        "auto s": seconds["auto"],
        "auto over direct": seconds["direct"] / seconds["auto"],
    }


def arithmetic_shares(launches: Mapping[str, int]) -> Row:
    """Of the convolutions' launches. They show a decode that fell back to the direct algorithm."""

    def share(ending: str) -> str:
        convolutions = {name: count for name, count in launches.items() if name.startswith("conv_")}
        ended = sum(count for name, count in convolutions.items() if name.endswith(ending))
        return f"{ended / sum(convolutions.values()):.0%}"

    return {"pairs": share("_pairs"), "fp16 chains": share("_half_pairs")}


def _layer_row(route: KernelRoute, channels: int, width: int, height: int) -> Row:
    layer = ConvLayer(channels, channels, 3, 3, keeps_raw=False, norm=True, zero_shift=True)
    arithmetics = {"direct": DIRECT, "auto": route.fastest_arithmetic(problem_of(layer), fits_fp16=True)}
    calls = {name: layer_call(route.method(layer, own), width, height) for name, own in arithmetics.items()}
    seconds = {name: milliseconds / 1000 for name, milliseconds in interleaved_ms(calls).items()}
    teraflop = 2 * layer.weight_count * WAN_FRAMES * width * height / 1e12
    return {**_compared(seconds), "auto TFLOP/s, as if direct": round(teraflop / seconds["auto"])}


def _clip_row(route: KernelRoute, clip: _Clip) -> Row:
    description, seconds = clip.describe(), {}
    weights = seeded_weights(description.weight_shapes, drawn_on=route.device)
    vae = Autoencoder(Checkpoint(description, weights), route.device, route.dtype)
    run: Callable[..., torch.Tensor] = vae.encode if description.encodes else vae.decode
    if description.encodes:
        given = seeded_pixels(*clip.size, drawn_on=route.device)[None]
        start = given[:, : description.frame_scale + 1]
    else:
        given = seeded_latent(*clip.size, description)
        start = given[:, :, :2]
    for algorithm in ("direct", "auto"):
        run(start, route=route.name, algorithm=algorithm)
        before, whole = launch_counts.copy(), functools.partial(run, given, route=route.name, algorithm=algorithm)
        seconds[algorithm] = median_seconds(whole, _RUNS, _ENOUGH_SECONDS)
    return {**_compared(seconds), **arithmetic_shares(launch_counts - before)}


def _rows(route: KernelRoute) -> Iterator[tuple[str, Row]]:
    labels = {"route": route.name, "dtype": dtype_name(route.dtype)}
    rates = tensor_rates(route)
    yield (
        "rates",
        {**labels, "as": route.card.speeds.name, **{f"{name} sums": round(rate) for name, rate in rates.items()}},
    )
    for channels, width, height in WAN_LAYERS:
        work = f"{channels} channels at {width}x{height}x{WAN_FRAMES}"
        yield "work", measured_or_noted({"work": work, **labels}, _layer_row, route, channels, width, height)
    for clip in CLIPS if route.name == "sm80" else CLIPS[:2]:
        yield "work", measured_or_noted({"work": str(clip), **labels}, _clip_row, route, clip)


@torch.inference_mode()
def print_rows(route_name: str, sources: str) -> None:
    """In the child process."""
    compiler.SOURCE_FOLDER, device = Path(sources), choose_device("cuda")
    for row in _rows(trusted_route(route_name, device, choose_dtype(None, device))):
        print(json.dumps(row), flush=True)


def _rows_of_a_child(route_name: str, card_name: str | None) -> Iterator[tuple[str, dict[str, object]]]:
    """With `card_name`, the card is throttled and stands in for that one."""
    with tempfile.TemporaryDirectory() as sources:
        copy_sources(Path(sources), throttled=card_name is not None)
        code = f"from comfyui_tacit.benchmarks.geforce import print_rows; print_rows({route_name!a}, {sources!a})"
        environment = os.environ | ({CARD_VARIABLE: card_name} if card_name else {})
        with subprocess.Popen(child_command(code), env=environment, cwd=sources, stdout=subprocess.PIPE) as child:
            assert child.stdout
            try:
                yield from map(json.loads, child.stdout)
            except BaseException:
                child.kill()
                raise
    if child.returncode:
        raise TacitError(f"The benchmark of route {route_name} failed, as shown above. `tacit doctor` may say why.")


def _check_rates(row: dict[str, Any]) -> None:
    if abs(row["fp16 sums"] / row["fp32 sums"] - _RATIO_OF_RATES) > _RATIO_TOLERANCE:
        raise TacitError(
            f"The throttled card sums at {row['fp16 sums']} TFLOP/s in fp16 and {row['fp32 sums']} in fp32, which is "
            "not a GeForce's ratio of 2. Close other programs that use it, or run `tacit bench quick` instead."
        )


def can_run(device: torch.device) -> bool:
    card = card_of(device)
    return card is not None and card.has_tensor_cores and card.capability >= (7, 5)


def run(report: Report) -> None:
    if not can_run(report.device):
        raise InputError(
            "The geforce suite needs the tensor cores of an RTX 20 or newer card. Try `tacit bench quick`."
        )
    routes = ["sm80", "sm75"] if choose_dtype(None, report.device) == torch.bfloat16 else ["sm75"]
    # Asked of torch, since TACIT_CARD may have renamed the card.
    is_real = is_geforce(torch.cuda.get_device_name(report.device))
    empty_the_gpu()  # The children need what earlier suites left there.
    tables: dict[str, list[Row]] = {"rates": [], "work": []}
    for route in routes[:1] if is_real else routes:
        for table, row in _rows_of_a_child(route, None if is_real else _EMULATED[route]):
            if table == "rates" and not is_real:
                _check_rates(row)
            tables[table].append(row)
    report.add(
        f"Tensor rates from registers alone in TFLOP/s, {'as they are' if is_real else 'emulated'}", tables["rates"]
    )
    report.add("GeForce", tables["work"])
    rows = [{"work": str(clip), "GB/s": round(most_gigabytes_per_second(clip.describe()))} for clip in CLIPS]
    report.add("The most that a layer with row pairs asks of an RTX 3060's 360 GB/s, by counting bytes", rows)
