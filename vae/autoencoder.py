"""The one way to a VAE on the engine. The library, the command, the runner and the nodes all come through here."""

import contextlib
import functools
import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import torch

from ..errors import BudgetError, InputError
from .checkpoint import Checkpoint, Source, read_checkpoint
from .devices import choose_device, choose_dtype
from .engine.model import Model
from .job import Job, Progress, program_within_budget
from .options import Options
from .planner.plan import planner_for


def _with_batch_axis(chunks: Generator[torch.Tensor, None, None]) -> Generator[torch.Tensor, None, None]:
    # Closing a generator expression would leave the decode, and its memory, alive under Python 3.12.
    with contextlib.closing(chunks):
        yield from (chunk[None] for chunk in chunks)


def _checked(progress: Progress | None) -> Progress | None:
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function of (done, total), or None; not a {type(progress).__name__}.")
    return progress


class Autoencoder:
    """A VAE on one device. `load_vae` makes one. Its weights are packed for the device when they are first used."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        resident: bool = True,
        auto_dtype: torch.dtype | None = None,
    ) -> None:
        """Unless `resident`, the packed weights leave the GPU between decodes. `auto_dtype` is as for Model."""
        if not isinstance(checkpoint, Checkpoint):
            raise InputError(f"An Autoencoder is not made directly from a {type(checkpoint).__name__}. Use load_vae.")
        self._checkpoint, self._requested = checkpoint, (device, dtype)
        self.description, self.device = checkpoint.description, choose_device(device)
        self.dtype = choose_dtype(dtype, self.device)
        self._decoder = Model(self.description, checkpoint.weights, self.device, self.dtype, resident, auto_dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the weights as they were read. A device or dtype left open is chosen where it is loaded."""
        load = functools.partial(load_vae, metadata=self._checkpoint.metadata)
        return load, (self._checkpoint.weights, *self._requested)

    def __repr__(self) -> str:
        return f"<Autoencoder: {self.description.family} in {self.dtype} on {self.device}>"

    def decode(
        self,
        latent: torch.Tensor,
        *,
        vram_budget: int | None = None,
        output_device: torch.device | str = "cpu",
        route: str = "auto",
        seed: int = 0,
        algorithm: str = "auto",
        progress: Progress | None = None,
    ) -> torch.Tensor:
        """(B, C, T, h, w) as ComfyUI's sampler leaves it -> (B, F, H, W, channels) float32 in 0..1.

        A 4-D latent is a batch of still images, each decoded as one frame. `vram_budget` is in bytes and includes the
        weights, but not the result; the default is whatever is free. It changes the speed, and never the picture.
        `seed` fixes the noise that some LTX VAEs add.

        The `algorithm` "auto" is the fastest arithmetic for this card that errs no more than stock, and "direct" sums
        every product in fp32. "winograd" is faster than "direct" on wide decoders, for more memory and more rounding
        error, and its last bits do depend on the budget and on free memory. Where it cannot run, it warns once and
        decodes directly.

        `progress(done, total)` is called with counts of frames as the work advances. Raising in it cancels the decode.
        """
        job = self.job(latent, Options(route, vram_budget, seed, algorithm))
        return job.collect(choose_device(output_device), progress=_checked(progress))

    def stream(
        self,
        latent: torch.Tensor,
        *,
        vram_budget: int | None = None,
        output_device: torch.device | str = "cpu",
        route: str = "auto",
        seed: int = 0,
        algorithm: str = "auto",
        progress: Progress | None = None,
    ) -> Generator[torch.Tensor, None, None]:
        """The frames of `decode`, as (1, f, H, W, channels) chunks: all of one batch item, then all of the next."""
        job = self.job(latent, Options(route, vram_budget, seed, algorithm))
        return _with_batch_axis(job.stream(choose_device(output_device), _checked(progress)))

    # The rest serves the pack's own command and nodes, which need a decode's shape and memory before it starts.

    def job(self, latent: Any, options: Options, unit_range: bool = True) -> Job:
        return Job(self._decoder, latent, options, unit_range)

    def decode_bytes(self, latent_shape: Sequence[int], options: Options) -> int:
        """The device memory that the fastest plan within the budget takes."""
        frames = latent_shape[2] if len(latent_shape) == 5 else 1
        size = frames, latent_shape[-2], latent_shape[-1]
        try:
            program = program_within_budget(self._decoder, options, size, "this latent")
        except BudgetError:  # The decode itself refuses it, and saves the latent.
            program = program_within_budget(self._decoder, options._replace(budget=None), size, "")
        return planner_for(program, size).plan(options.budget or math.inf).peak_bytes

    def check_options(self, options: Options) -> None:
        """Raise if the route cannot run, or if the budget is too small for any latent."""
        program_within_budget(self._decoder, options, (1, 1, 1), f"any {self.description.family} latent")


Decoder = Autoencoder


def load_vae(
    path: Source,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    *,
    metadata: Mapping[str, str] | None = None,
) -> Autoencoder:
    """Open a Wan 2.1, Wan 2.2, Qwen-Image, LTX or HunyuanVideo 1.5 VAE, from a file or from a state dict.

    By default it runs on the GPU in bf16, or on the CPU in fp32. A state dict is copied. LTX keeps its structure in
    its file's `metadata`, so pass that along with a state dict.
    """
    choose_dtype(dtype, choose_device(device))  # A wrong one is refused before gigabytes are read.
    return Autoencoder(read_checkpoint(path, metadata), device, dtype)
