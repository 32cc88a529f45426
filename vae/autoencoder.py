"""The one way to a VAE on the engine. The library, the command, the runner and the nodes all come through here."""

import contextlib
import functools
import math
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import torch

from ..errors import BudgetError, InputError, UnknownVAEError
from ..log import warn
from .checkpoint import Checkpoint, Source, read_both_directions, read_checkpoint
from .decode_job import DecodeJob
from .devices import choose_device, choose_dtype
from .encode_job import EncodeJob
from .engine.model import Model
from .engine.pixel_frames import Clip
from .job import Progress, may_shed, model_for, program_within_budget
from .mosaic_job import MosaicJob
from .network.direction import DECODE, ENCODE, Direction
from .options import Options
from .pixels import clips_in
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
    """A VAE on one device. `load_vae` makes one. Each direction's weights are packed when it is first used."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        resident: bool = True,
        auto_dtype: torch.dtype | None = None,
        other: Checkpoint | str = "This VAE was loaded for the other direction alone. Load it with load_vae.",
    ) -> None:
        """`other` is the direction that `checkpoint` is not, or the reason why that one cannot run.

        Unless `resident`, the packed weights leave the GPU between jobs. `auto_dtype` is as for Model.
        """
        if not isinstance(checkpoint, Checkpoint):
            raise InputError(f"An Autoencoder is not made directly from a {type(checkpoint).__name__}. Use load_vae.")
        self._checkpoint, self._requested = checkpoint, (device, dtype)
        self.description, self.device = checkpoint.description, choose_device(device)
        self.dtype = choose_dtype(dtype, self.device)
        self._other = other
        siblings = weakref.WeakSet[Model]()
        self._models = {
            own.description.direction: Model(
                own.description, own.weights, self.device, self.dtype, resident, auto_dtype, siblings
            )
            for own in (checkpoint, other)
            if isinstance(own, Checkpoint)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the weights as they were read. A device or dtype left open is chosen where it is loaded."""
        weights = {name: weight for model in self._models.values() for name, weight in model.weights.items()}
        return functools.partial(load_vae, metadata=self._checkpoint.metadata), (weights, *self._requested)

    def _model(self, direction: Direction) -> Model:
        if direction not in self._models:
            raise UnknownVAEError(self._other)
        return self._models[direction]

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
        latent_format: str = "comfyui",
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

        With `latent_format` "diffusers", the latent is the normalised one that diffusers' pipelines hold.

        `progress(done, total)` is called with counts of frames as the work advances. Raising in it cancels the decode.
        """
        job = self.job(latent, Options(route, vram_budget, seed, algorithm, latent_format))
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
        latent_format: str = "comfyui",
        progress: Progress | None = None,
    ) -> Generator[torch.Tensor, None, None]:
        """The frames of `decode`, as (1, f, H, W, channels) chunks: all of one batch item, then all of the next."""
        job = self.job(latent, Options(route, vram_budget, seed, algorithm, latent_format))
        return _with_batch_axis(job.stream(choose_device(output_device), _checked(progress)))

    def encode(
        self,
        pixels: torch.Tensor,
        *,
        vram_budget: int | None = None,
        output_device: torch.device | str = "cpu",
        route: str = "auto",
        algorithm: str = "auto",
        seed: int = 0,
        latent_format: str = "comfyui",
        progress: Progress | None = None,
    ) -> torch.Tensor:
        """(B, F, H, W, channels), floating point in 0..1 or uint8 -> (B, C, T, h, w) float32, as VAE Encode gives it.

        Last frames and a border that make no whole latent pixel are dropped, with a warning. The options are those of
        `decode`. No encoder adds noise, so `seed` changes nothing.
        """
        job = self.encode_job(clips_in(pixels), Options(route, vram_budget, seed, algorithm, latent_format))
        job.tell_losses(warn)
        return job.latent(choose_device(output_device), progress=_checked(progress))

    # The rest serves the pack's own command and nodes, which need a job's shape and memory before it starts.

    def job(self, latent: Any, options: Options, unit_range: bool = True) -> DecodeJob:
        return DecodeJob(self._model(DECODE), latent, options, unit_range)

    def encode_job(self, clips: Sequence[Clip], options: Options, unit_range: bool = True) -> EncodeJob:
        model = self._model(ENCODE)
        return (MosaicJob if model.description.mosaic else EncodeJob)(model, clips, options, unit_range)

    def peak_bytes(self, shape: Sequence[int], options: Options) -> int:
        """What the fastest plan within the budget takes, for `description` on an input with its channels second."""
        description, model = self.description, self._model(self.description.direction)
        frames, *sides = shape[2] if len(shape) == 5 else 1, *shape[-2:]
        if mosaic := description.mosaic:
            frames, sides = min(frames, mosaic.part_frames), [min(side, mosaic.tile) for side in sides]
        if description.encodes:
            sides = [max(1, side // description.scale) * description.scale // description.pixel_patch for side in sides]
        size, model = (frames, sides[0], sides[1]), model_for(model, frames)
        shedding = may_shed(model, shape[0], frames)
        try:
            program = program_within_budget(model, options, size, shedding, "")
        except BudgetError:  # The job itself deals with that.
            program = program_within_budget(model, options._replace(budget=None), size, shedding, "")
        return planner_for(program, size, shedding).plan(options.budget or math.inf).peak_bytes

    def check_options(self, options: Options) -> None:
        """Raise if the route cannot decode, or if the budget is too small for any latent."""
        task = f"any {self.description.family} latent"
        program_within_budget(self._model(DECODE), options, (1, 1, 1), shedding=False, task=task)


Decoder = Autoencoder


def load_vae(
    path: Source,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    *,
    metadata: Mapping[str, str] | None = None,
) -> Autoencoder:
    """Open a VAE of a family that Tacit runs, from a file or from a state dict.

    By default it runs on the GPU in bf16, or on the CPU in fp32. A state dict is copied. LTX keeps its structure in
    its file's `metadata`, so pass that along with a state dict.
    """
    choose_dtype(dtype, choose_device(device))  # A wrong one is refused before gigabytes are read.
    checkpoint, other = read_both_directions(path, metadata)
    return Autoencoder(checkpoint, device, dtype, other=other)


def load_one_direction(
    direction: Direction, path: Source, device: torch.device | str | None, dtype: torch.dtype | None
) -> Autoencoder:
    """The other direction's weights are not read, and need not be any that Tacit runs."""
    choose_dtype(dtype, choose_device(device))
    return Autoencoder(read_checkpoint(path, direction=direction), device, dtype)
