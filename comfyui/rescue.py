"""Saves a latent, which may have taken an hour to sample, when the node that was to decode it fails."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import DecodeError, TacitError
from ..files.latent_file import save_latent
from . import host

_SAVED, _NOT_SAVED = "The latent is saved as", "The latent could not be saved"


def _with_latent_saved(error: Exception, latent: torch.Tensor) -> Exception:
    """The error to raise instead, which also says where the latent is."""
    try:
        path = host.new_output_path("latents/Tacit", ".latent")
        save_latent(latent, path)
        outcome = f"{_SAVED} {path}, for `tacit decode` or Load Latent."
    except (OSError, TacitError) as refusal:
        outcome = f"{_NOT_SAVED} ({str(refusal).removesuffix('.')}); add a SaveLatent node to keep it."
    message = f"{str(error).strip().removesuffix('.')}. {outcome}"
    # The host unloads its models after torch's own out-of-memory errors, so those must stay what they are.
    if isinstance(error, TacitError | RuntimeError):
        error.args = (message,)
        return error
    return DecodeError(f"{type(error).__name__}: {message}")


def _is_sound(latent: Any) -> bool:
    try:
        return isinstance(latent, torch.Tensor) and latent.numel() > 0 and bool(latent.isfinite().all())
    except RuntimeError:  # It lies on a card that serves nothing more.
        return False


@contextlib.contextmanager
def keeping(latent: Any, failures: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    """After one of `failures` in the block, a sound latent is saved, and only once. Cancelling is no failure."""
    try:
        yield
    except failures as error:
        is_dealt_with = _SAVED in str(error) or _NOT_SAVED in str(error)
        if is_dealt_with or host.is_cancellation(error) or not _is_sound(latent):
            raise
        told = _with_latent_saved(error, latent)
        if told is error:
            raise
        raise told from error
