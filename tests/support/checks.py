"""Guards against tests that pass for the wrong reason."""

import contextlib
import os

import pytest
import torch

from comfyui_tacit.kernels.conv import winograd
from comfyui_tacit.kernels.runtime.launch import launch_counts
from comfyui_tacit.vae.job import Job


@contextlib.contextmanager
def poisoned_allocations():
    """New tensors start as NaN, so an element that a kernel skips cannot pass for a result."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert torch.empty(1).isnan().all() or torch.__version__ < "2.1"  # torch 2.0 cannot fill them.
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def on_route(name):
    """Fails unless the block convolves on route `name`, and on no other."""
    before = launch_counts.copy()
    yield
    assert {kernel.split("_")[1] for kernel in launch_counts - before if kernel.startswith("conv_")} == {name}


@contextlib.contextmanager
def by_row_pairs(*kinds):
    """Fails unless the block runs row pairs of exactly these kinds: "half_pairs", "pairs", both or neither."""
    before = launch_counts.copy()
    yield
    assert {kernel.split("_", 2)[2] for kernel in launch_counts - before if kernel.endswith("pairs")} == set(kinds)


@contextlib.contextmanager
def by_frame_pairs():
    before = launch_counts["conv_sm90_frame_pairs"]
    yield
    assert launch_counts["conv_sm90_frame_pairs"] > before


@contextlib.contextmanager
def by_winograd(route):
    """Fails unless the block runs Winograd's transforms, with the products on `route`."""
    before = launch_counts.copy()
    yield
    assert {"winograd_weights", "winograd_input", f"gemm_{route}", "winograd_output"} <= set(launch_counts - before)


@contextlib.contextmanager
def in_tiles_of(shape):
    """Has Winograd take that shape, and fails unless it does. In frames as small as a test's another may be cheaper."""
    launched, load = [], winograd.load_kernel
    winograd._ways.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd.WinogradMethod, "_cost", lambda self, sizes: sizes.shape != shape)
        patch.setattr(winograd, "load_kernel", lambda variant, on: launched.append(variant) or load(variant, on))
        try:
            yield
        finally:
            winograd._ways.cache_clear()
    defines = [dict(variant.defines) for variant in launched[-3:]]
    assert {(own["ALONG_TIME"], own["TILE_WIDTH"]) for own in defines} == {shape}


def assert_within_rounding(result, expected, dtype, roundings=1):
    """In norm, and for the worst element. `expected` is float64."""
    # fp32 sums of thousands of terms err by several roundings; a 16-bit result by one.
    epsilon = roundings * max(torch.finfo(dtype).eps, 1e-5)
    assert result.shape == expected.shape
    difference = result.double() - expected
    assert difference.norm() <= epsilon * expected.norm()
    assert (difference.abs() <= 2 * epsilon * (expected.abs() + expected.square().mean().sqrt())).all()


def assert_same_pixels(frames, expected, tolerance=1e-4):
    assert expected.std() > 0.02, "flat pictures would agree whatever the decoder did"
    torch.testing.assert_close(frames, expected, rtol=0, atol=tolerance)


def tacit_warnings(caplog):
    return [record.getMessage() for record in caplog.get_records("call") if _is_tacit_warning(record)]


def _is_tacit_warning(record):
    return record.name == "comfyui_tacit" and record.levelname == "WARNING"


def skip_outside_ci(reason):
    """In CI a missing tool would silently leave the tests that need it unrun."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def given_to_jobs(monkeypatch, keyword):
    """Grows with that option of each Job that is made."""
    values, construct = [], Job.__init__

    def recorded(job, model, size, options):
        values.append(getattr(options, keyword))
        construct(job, model, size, options)

    monkeypatch.setattr(Job, "__init__", recorded)
    return values
