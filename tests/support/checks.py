"""Guards against tests that pass for the wrong reason."""

import contextlib

import torch

from comfyui_tacit.kernels.launch import launch_counts


@contextlib.contextmanager
def poisoned_allocations():
    """New tensors start as NaN, so an element that a kernel skips cannot pass for a result."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert torch.empty(1).isnan().all()
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def on_route(name):
    """Fails unless the block launches the Hopper kernel exactly when `name` says so."""
    before = launch_counts["conv_sm90"]
    yield
    assert (launch_counts["conv_sm90"] > before) == (name == "sm90")


def assert_same_pixels(frames, expected, tolerance=1e-4):
    assert expected.std() > 0.02, "flat pictures would agree whatever the decoder did"
    torch.testing.assert_close(frames, expected, rtol=0, atol=tolerance)


def tacit_warnings(caplog):
    return [record.getMessage() for record in caplog.get_records("call") if _is_tacit_warning(record)]


def _is_tacit_warning(record):
    return record.name == "comfyui_tacit" and record.levelname == "WARNING"
