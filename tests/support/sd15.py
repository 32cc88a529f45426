"""The three stages of SD 1.5 in ComfyUI, stock and through our nodes. A CPU gets narrow networks."""

import contextlib
import tempfile
import time
from pathlib import Path

import filelock
import pytest
import torch

from comfyui_tacit import NODE_CLASS_MAPPINGS
from comfyui_tacit.benchmarks.seeded_sd15 import sampled, seeded_clip, seeded_unet, seeded_vae

from .faults import routes_taken

STAGES = ("CLIP", "Model", "VAE")
TOKENS = {"l": [[(token, 1.0) for token in (49406, *range(1000, 1020), *[49407] * 56)]]}


def build(stage, device, exact=False):
    """In the dtypes that ComfyUI chooses on a recent card, or `exact`ly in fp32."""
    narrow = device.type == "cpu"
    if stage == "CLIP":
        return seeded_clip(device, narrow)
    if stage == "Model":
        return seeded_unet(device, torch.float32 if exact or narrow else torch.float16, narrow)
    return seeded_vae(device, torch.float32 if exact or narrow else torch.bfloat16, narrow)


def protected(stage, thing, **options):
    node = NODE_CLASS_MAPPINGS[f"TacitSafeGEMM{stage}"]
    [clone] = getattr(node(), node.FUNCTION)(**{stage.lower(): thing}, **options)
    return clone


@torch.inference_mode()
def output_of(stage, thing):
    if stage == "CLIP":
        return thing.encode_from_tokens(TOKENS).cpu()
    narrow = (thing.load_device if stage == "Model" else thing.device).type == "cpu"
    side = 32 if narrow else 256
    if stage == "Model":
        return sampled(thing, side, steps=2, narrow=narrow).cpu()
    return thing.decode(torch.randn(1, 4, side // 8, side // 8, generator=torch.Generator().manual_seed(0))).cpu()


def output_and_seconds(stage, thing):
    """The time is that of a later run, once the kernels are compiled."""
    output, seconds = output_of(stage, thing), []
    for _ in range(2 if torch.cuda.is_available() else 1):
        started = time.perf_counter()
        output_of(stage, thing)
        seconds.append(time.perf_counter() - started)
    return output, min(seconds)


@contextlib.contextmanager
def _card_to_itself():
    """The healthy and the broken process start together, and must not be timed together."""
    with filelock.FileLock(Path(tempfile.gettempdir(), "tacit-sd15.lock")):
        yield


@_card_to_itself()
def run_broken(device):
    """For a process in which cuBLAS fails."""
    results = {}
    for stage in STAGES:
        stock = build(stage, device)
        with pytest.raises(RuntimeError, match="CUBLAS_STATUS_NOT_SUPPORTED"):
            output_of(stage, stock)
        with routes_taken() as routes, routes_taken("conv_") as convolutions:
            output, seconds = output_and_seconds(stage, protected(stage, stock))
        results[stage] = {"output": output, "seconds": seconds, "routes": sorted(routes | convolutions - {"torch"})}
        print(f"{stage} multiplied on {sorted(routes)} and convolved on {sorted(convolutions)}")
        with pytest.raises(RuntimeError, match="CUBLAS_STATUS_NOT_SUPPORTED"):
            output_of(stage, stock)
    return results


@_card_to_itself()
def run_healthy(device):
    results = {}
    for stage in STAGES:
        output, seconds = output_and_seconds(stage, build(stage, device))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = output_of(stage, build(stage, device, exact=True))
        results[stage] = {"output": output, "seconds": seconds, "exact": exact}
    return results


def assert_as_close_to_fp32(broken, healthy):
    """Going around cuBLAS rounds differently, but no worse."""
    for stage in STAGES:
        exact = healthy[stage]["exact"]
        ours, stock = (float((run[stage]["output"] - exact).norm() / exact.norm()) for run in (broken, healthy))
        print(f"{stage}: error against fp32 {ours:.1e}, and {stock:.1e} on a healthy machine")
        assert exact.std() > 0.05
        assert stock < 0.1
        assert ours <= 2 * stock + 5e-5
