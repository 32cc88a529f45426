"""One decode of one latent, from the checks to the last frame."""

import contextlib
import math
from collections.abc import Callable, Generator
from typing import Any

import torch

from ..errors import DecodeError, OutOfMemoryError
from ..kernels.conv import MAX_FRAMES, Route
from ..kernels.out_of_memory import is_out_of_memory
from ..kernels.routes import open_route
from ..log import warn
from .delivery import Chunk, deliver
from .devices import dtype_name, wider_dtype
from .engine import run_clip
from .latent import checked_latent
from .memory import new_result
from .model import Model
from .plan import Plan, plan_decode

Progress = Callable[[int, int], None]
"""Called with (frames done, frames in all) after each chunk. It may raise to cancel."""

# torch's allocator holds more than its live tensors: it rounds blocks up, and splits and keeps freed ones.
_ALLOCATOR_OVERHEAD, _ALLOCATOR_BYTES = 1.2, 64 * 2**20


def device_bytes(model: Model, route: Route, plan: Plan) -> int:
    """The memory to have free on the device: weights and working memory, but not a result collected there."""
    return int((model.weight_bytes(route.dtype) + plan.working_bytes) * _ALLOCATOR_OVERHEAD) + _ALLOCATOR_BYTES


class _NotFiniteError(Exception):
    """A chunk came out with NaN or infinity in it."""


class Job:
    def __init__(self, model: Model, latent: Any, route: str = "auto", unit_range: bool = True) -> None:
        """Check the latent, get the route ready and plan; no frame is decoded yet.

        Pixels are clamped to 0..1, or without `unit_range` left as the network gives them, in about -1..1.
        """
        self._model, self._route_name, self._unit_range = model, route, unit_range
        self.latent = checked_latent(latent, model.description)
        self._max_frames = MAX_FRAMES
        self._use_dtype(model.dtype)

    def _use_dtype(self, dtype: torch.dtype) -> None:
        self.route = open_route(self._route_name, self._model.device, dtype, self._model.description.layers)
        self._make_plan()

    def _make_plan(self) -> None:
        _, _, frames, height, width = self.latent.shape
        self.plan = plan_decode(self._model.description, (frames, height, width), self.route, self._max_frames)

    @property
    def shape(self) -> tuple[int, int, int, int, int]:
        """(B, F, H, W, C) of the whole result."""
        return (len(self.latent), *self.plan.output_shape)

    @property
    def frame_count(self) -> int:
        return math.prod(self.shape[:2])

    @property
    def device_bytes(self) -> int:
        return device_bytes(self._model, self.route, self.plan)

    def __str__(self) -> str:
        _, _, height, width, _ = self.shape
        frames = f"{self.frame_count} frames" if self.frame_count > 1 else "1 frame"
        return (
            f"{self._model.description.family}, {width}x{height}, {frames}, "
            f"route {self.route.name} in {dtype_name(self.route.dtype)} on {self.route.device}"
        )

    def stream(
        self, output_device: torch.device, progress: Progress | None = None
    ) -> Generator[torch.Tensor, None, None]:
        """Yield (f, H, W, C) fp32 chunks that are the caller's to keep, one batch item after another."""
        with contextlib.closing(self._borrowed_chunks(output_device, progress)) as chunks:
            for chunk in chunks:
                yield chunk.to(output_device, copy=self._crosses_to_host(output_device))

    def collect(
        self, output_device: torch.device, dtype: torch.dtype = torch.float32, progress: Progress | None = None
    ) -> torch.Tensor:
        """The whole result, (B, F, H, W, C)."""
        result = new_result(self.shape, dtype, output_device)
        frames, done = result.flatten(0, 1), 0
        with contextlib.closing(self._borrowed_chunks(output_device, progress)) as chunks:
            for chunk in chunks:
                frames[done : done + len(chunk)] = chunk
                done += len(chunk)
        return result

    def _crosses_to_host(self, output_device: torch.device) -> bool:
        return output_device.type == "cpu" and self.route.device.type == "cuda"

    def _borrowed_chunks(
        self, output_device: torch.device, progress: Progress | None
    ) -> Generator[torch.Tensor, None, None]:
        done = 0
        while True:
            try:
                with contextlib.closing(self._chunks_from(done, self._crosses_to_host(output_device))) as chunks:
                    for chunk in chunks:
                        if len(chunk):
                            yield chunk
                        done += len(chunk)
                        if progress:
                            progress(done, self.frame_count)
                return
            except _NotFiniteError:
                recover = self._widen
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                recover = self._shrink
            # Outside the handlers, so that no traceback keeps the failed attempt's tensors alive.
            recover()

    def _chunks_from(self, first_frame: int, to_host: bool) -> Generator[torch.Tensor, None, None]:
        """Finished chunks from `first_frame` on. Its batch item restarts, since later frames need its history.

        Chunks before that frame come out empty, so that the caller can cancel meanwhile.
        """
        first_item, to_skip = divmod(first_frame, self.shape[1])
        with (
            contextlib.closing(self._queued_chunks(first_item)) as queued,
            contextlib.closing(deliver(queued, self.route.device, to_host)) as finished,
        ):
            for pixels, total in finished:
                if not math.isfinite(total):
                    raise _NotFiniteError
                yield pixels[to_skip:]
                to_skip = max(0, to_skip - len(pixels))

    def _queued_chunks(self, first_item: int) -> Generator[Chunk, None, None]:
        packed = self._model.packed_for(self.route)
        for item in self.latent[first_item:]:
            for pixels in run_clip(self._model.description.stages, packed, self.route, self.plan, item):
                total = pixels.sum()
                yield Chunk(pixels.add_(1).mul_(0.5).clamp_(0, 1) if self._unit_range else pixels, total)

    def _shrink(self) -> None:
        if max(self.plan.chunk_lengths) == 1:
            raise OutOfMemoryError(
                f"Out of memory on {self.route.device}: this decode needs {self.device_bytes / 2**30:.1f} GiB there. "
                "Close other programs that use that memory, or decode at a lower resolution."
            )
        warn(
            f"Out of memory on {self.route.device}, so the decode is redone one frame at a time. Pixels stay the same."
        )
        self._max_frames = 1
        self._make_plan()

    def _widen(self) -> None:
        narrow = self.route.dtype
        for name, weight in self._model.weights.items():
            if not weight.float().isfinite().all():
                raise DecodeError(f"The VAE is damaged: {name} holds NaN or infinity. Download it again.")
        wider = wider_dtype(narrow, self.route.device)
        if wider is None:
            raise DecodeError(
                f"The decoder overflowed {dtype_name(narrow)}. The latent's values reach "
                f"{self.latent.abs().max():.3g}, where about 10 is usual. Check the sampler and the VAE file."
            )
        warn(f"The decoder overflowed {dtype_name(narrow)}, so the decode is redone in {dtype_name(wider)}.")
        self._use_dtype(wider)
