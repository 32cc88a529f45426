"""One decode or encode, from the checks to the last frame."""

import abc
import collections
import contextlib
import math
from collections.abc import Callable, Generator

import torch

from ..errors import DecodeError, InputError, OutOfMemoryError, RouteError
from ..kernels.runtime.out_of_memory import is_out_of_memory
from ..log import decode_logger, warn
from .budget import check_budget, size_text
from .devices import dtype_name, wider_dtype
from .engine.copy_out import FinishedPart, copied_out
from .engine.destination import Destination, part_of
from .engine.engine import Engine, ResultPart, Source
from .engine.memory import CPU, free_bytes, new_buffer, new_result, release_cache_beyond
from .engine.model import Model
from .engine.pinned import pinned_bytes
from .network.description import Extent
from .network.reach import within
from .options import Options
from .planner.plan import HOST_BYTES, planner_for
from .planner.program import Program

Progress = Callable[[int, int], None]
"""Called with (frames done, frames in all) after each chunk. It may raise to cancel."""

# However little is free, tiling for less than this is not worth its time.
_ALWAYS_FREE = 256 * 2**20
_SHRINKING = 0.6
_MORE_HOST_BYTES = 4


class _NotFiniteError(Exception):
    """A chunk came out with NaN or infinity in it."""


def model_for(model: Model, frames: int) -> Model:
    return (frames == 1 and model.for_stills) or model


def joins_stills(model: Model, frames: int) -> bool:
    return frames == 1 and model.description.frames_are_independent


def may_shed(model: Model, items: int, frames: int) -> bool:
    """A batch's next clip would have to wait for the weights again. An encoder's heavy ones come last."""
    return not (model.is_resident or model.description.encodes) and (items == 1 or joins_stills(model, frames))


def program_within_budget(model: Model, options: Options, input_size: Extent, shedding: bool, task: str) -> Program:
    """Raises BudgetError if there is none."""
    dtype = model.auto_dtype if options.algorithm == "auto" else model.dtype
    program = model.programs.ready(options.route, dtype, options.algorithm)
    check_budget(options.budget, planner_for(program, input_size, shedding), task, options.budget_widget)
    return program


class Job(abc.ABC):
    def __init__(self, model: Model, batch_size: tuple[int, int, int, int], options: Options) -> None:
        """Check the budget, and get the route ready; nothing is computed yet. The first stage gets (B, F, H, W)."""
        model = model_for(model, batch_size[1])
        self._model, self._options, self.direction = model, options, model.description.direction
        self.shape = (batch_size[0], *model.description.output_shape(batch_size[1:]))
        """(B, F, H, W, C) of the whole result."""
        self._joins_stills = joins_stills(model, batch_size[1])
        """The engine takes the batch as one clip, so that its pictures share launches."""
        items, frames, height, width = batch_size
        self._may_shed = may_shed(model, items, frames)
        items, frames = (frames, items) if self._joins_stills else (items, frames)
        self._input_size = frames, height, width
        self._clips_and_frames = items, model.description.output_shape(self._input_size)[0]
        """Of the result, as the engine makes it."""
        frames, height, width = model.description.picture_size(self._input_size)
        self.frame_count = items * frames
        """Of pictures, whichever way it goes."""
        self._size_text = f"{width}x{height}"
        task = f"{'encoding ' * model.description.encodes}{model.description.family} at {self._size_text}"
        self._use(program_within_budget(model, options, self._input_size, self._may_shed, task))
        self._budget = math.inf if options.budget is None else options.budget
        self.plan = self._planner.unlimited
        """Once the job has started, the plan that it follows."""
        self._queued_frames = 0.0
        self.granted_bytes = math.inf
        """For a host that wants some of the free memory left alone. Unlike a budget, it yields to the minimum."""

    @abc.abstractmethod
    def _source_of(self, item: int) -> Callable[[], Source]:
        """A way to read one batch item, anew for each window."""

    @abc.abstractmethod
    def _convert(self, result: torch.Tensor) -> None:
        """In place, from what the network gives to what the caller wants."""

    @abc.abstractmethod
    def _frames_done(self, finished: FinishedPart | None, queued_frames: float) -> int:
        """Out of `frame_count`. `queued_frames` is the engine's, through all items."""

    def _frames_wanted(self, item: int) -> int:
        """Of one of the engine's clips. Later ones are left unwritten."""
        return self._clips_and_frames[1]

    def _check_input(self) -> None:  # noqa: B027
        """For faults that cost too much to look for before a result has shown them."""

    @abc.abstractmethod
    def _overflow_advice(self) -> str: ...

    def _use(self, program: Program) -> None:
        self._program, self.route = program, program.route
        self._planner = planner_for(program, self._input_size, self._may_shed)

    def _go_on_directly(self, dtype: torch.dtype) -> None:
        self._use(self._model.programs.ready(self._options.route, dtype, "direct"))

    @property
    def has_budget(self) -> bool:
        return self._options.budget is not None

    @property
    def wanted_bytes(self) -> int:
        """The device memory to have free for the fastest plan within the budget, without a result collected there."""
        return self._planner.plan(self._budget).peak_bytes

    @property
    def resident_bytes(self) -> int:
        """The weights that are on the device already, and so are not among its free memory."""
        return self._model.resident_bytes()

    @property
    def pinned_bytes(self) -> int:
        """The RAM that is still to be pinned, beside the result."""
        if self.route.device.type != "cuda":
            return 0
        plan = self._planner.plan(min(self._budget, self.granted_bytes))
        return pinned_bytes(self._program, plan, self._model.will_park(self._program, plan.parks_weights))

    @property
    def least_bytes(self) -> int:
        return self._planner.least_budget

    def __str__(self) -> str:
        frames = f"{self.frame_count} frames" if self.frame_count > 1 else "1 frame"
        tiles = max(section.tiles for section in self.plan.sections)
        counts = collections.Counter(method.arithmetic.name for method in self._program.all_methods)
        return (
            f"{self._model.description.family}, {self._size_text}, {frames}, "
            f"route {self.route.name} in {dtype_name(self.route.dtype)} on {self.route.device}"
            + (f", {self.plan.winograd_layers} layers by Winograd" if self._program.allows_winograd else "")
            + "".join(f", {count} layers by {name}" for name, count in counts.items() if name != "direct")
            + (f", as {tiles} exact tiles in {size_text(self.plan.peak_bytes)}" if tiles > 1 else "")
        )

    def stream(
        self, output_device: torch.device, progress: Progress | None = None
    ) -> Generator[torch.Tensor, None, None]:
        """Yield (f, H, W, C) fp32 chunks that are the caller's to keep, one batch item after another."""
        unfinished = torch.empty(0)

        def finished_by(item: int, part: ResultPart) -> torch.Tensor | None:
            nonlocal unfinished
            if part.tiles == 1:
                return part.pixels.to(output_device, copy=True)
            if len(unfinished) < len(part.window):
                unfinished = new_buffer((len(part.window), *self.shape[2:]), torch.float32)
            part_of(unfinished, part.window.start, part).copy_(part.pixels)
            if part.tile < part.tiles - 1:
                return None
            return unfinished[within(part.place.frames, part.window)].to(output_device, copy=True)

        with contextlib.closing(self._run(finished_by, output_device, progress)) as chunks:
            for chunk in chunks:
                yield from chunk.split(1) if self._joins_stills else [chunk]

    def collect(
        self, output_device: torch.device, dtype: torch.dtype = torch.float32, progress: Progress | None = None
    ) -> torch.Tensor:
        """The whole result, (B, F, H, W, C)."""
        return self.fill(new_result(self.shape, dtype, output_device, self.pinned_bytes), progress)

    def fill(self, result: torch.Tensor, progress: Progress | None = None) -> torch.Tensor:
        """`result` may have any strides."""
        if result.shape != self.shape:
            raise InputError(f"The output has shape {tuple(result.shape)}, but the frames have {self.shape}.")

        destination = Destination(result.transpose(0, 1) if self._joins_stills else result)
        collections.deque(self._run(destination.place, result.device, progress, destination), maxlen=0)
        return result

    def _run(
        self,
        take: Callable[[int, ResultPart], torch.Tensor | None],
        output_device: torch.device,
        progress: Progress | None,
        destination: Destination | None = None,
    ) -> Generator[torch.Tensor, None, None]:
        """Give every part to `take`, and yield what that returns. After a failure, go on from the last whole frame.

        Without a `destination`, the job is a stream.
        """
        whole = shown = 0
        to_host, reporting = output_device.type == "cpu", False
        meanwhile = destination.touch_next_frame if destination else None
        while True:
            spare = self._make_plan(
                streaming=not destination, unwritten=destination.untouched_bytes if destination else 0
            )
            try:
                with (
                    contextlib.closing(self._queued(whole, spare)) as queued,
                    contextlib.closing(copied_out(queued, self.route.device, to_host, meanwhile)) as arriving,
                ):
                    for finished in arriving:
                        frames = None
                        if finished:
                            if not math.isfinite(finished.total):
                                raise _NotFiniteError
                            frames = take(finished.item, finished.part)
                            whole = finished.item * self._clips_and_frames[1] + finished.part.whole_frames
                        if progress:
                            shown = max(shown, self._frames_done(finished, self._queued_frames))
                            reporting = True  # Whatever the caller raises is no failure of the job.
                            progress(shown, self.frame_count)
                            reporting = False
                        if frames is not None:
                            yield frames
                return
            except _NotFiniteError:
                recover = self._outgrow_overflow
            except RuntimeError as error:
                if reporting or not is_out_of_memory(error):
                    raise
                recover = self._shrink
            finally:
                finished = None  # It holds the output buffers.
            # Outside the handlers, so that no traceback keeps the failed attempt's tensors alive.
            recover()

    def _make_plan(self, streaming: bool, unwritten: int) -> float:
        """Returns how much of the budget is left over."""
        free = free_bytes(self.route.device) - (unwritten if self.route.device.type == "cpu" else 0)
        limit = min(self._budget, max(min(free + self.resident_bytes, self.granted_bytes), _ALWAYS_FREE))
        # A halo on both sides of a window is only worth its time around a longer one. And each cut saves a GroupNorm
        # from running the stages before it again.
        needs_more = self._model.description.look_ahead or self._model.description.has_group_norms
        host_bytes: float = HOST_BYTES * (_MORE_HOST_BYTES if needs_more else 1)
        # Asking the system is slow, and only a plan in tiles needs to know.
        if not self._planner.fits_unlimited(limit):
            host_bytes = min(host_bytes, (free_bytes(CPU) - unwritten - self.pinned_bytes) / 2)
        self.plan = self._planner.plan(limit, streaming, host_bytes)
        decode_logger.info("[Tacit] %s %s.", self.direction.doing.capitalize(), self)
        return self._model.make_way(limit - self.plan.peak_bytes)

    def _queued(self, first_frame: int, spare: float) -> Generator[FinishedPart | None, None, None]:
        release_cache_beyond(spare, self.route.device)
        engine = Engine(self._model, self._program, self.plan, spare, self._options.seed)
        items, frames = self._clips_and_frames
        first_item, start = divmod(first_frame, frames)
        for item in range(first_item, items):
            wanted = range(start if item == first_item else 0, self._frames_wanted(item))
            # Python 3.12 keeps a closed generator's variables, and so the pool, unless it had a block to leave.
            with contextlib.closing(engine.run(self._source_of(item), wanted)) as parts:
                for part in parts:
                    self._queued_frames = item * frames + engine.queued_frames
                    yield part and self._finished(item, part)

    def _finished(self, item: int, part: ResultPart) -> FinishedPart:
        total = part.pixels.sum()
        self._convert(part.pixels)
        return FinishedPart(item, part, total)

    def _shrink(self) -> None:
        verb, made = self.direction.verb, self.direction.made.capitalize()
        if self.plan.peak_bytes <= self.least_bytes:
            grows = self._model.description.grows_with_the_clip
            raise OutOfMemoryError(
                f"Out of memory on {self.route.device}: this {verb} needs {size_text(self.least_bytes)} there. "
                f"Close other programs that use that memory, or {verb} "
                + ("a smaller or shorter clip." if grows else "at a lower resolution.")
            )
        self._budget = max(self.least_bytes, _SHRINKING * self.plan.peak_bytes)
        warn(
            f"Out of memory on {self.route.device}, so the {verb} goes on in {size_text(self._budget)}. "
            + (f"{made} differ only by rounding." if self.plan.winograd_layers else f"{made} stay the same.")
        )

    def _outgrow_overflow(self) -> None:
        self._check_input()
        model = self._model
        # SDXL's weights overflow fp16 for many pictures. Where fp16 was our own choice, it is not tried again.
        gives_up_fp16 = model.description.has_group_norms and self.route.dtype == model.auto_dtype != model.dtype
        if gives_up_fp16:
            model.auto_dtype = model.dtype
        if gives_up_fp16 or not (self.plan.winograd_layers or self._program.risks_fp16):
            self._widen()
            return
        network, cause = self.direction.network, "Winograd" if self.plan.winograd_layers else "algorithm auto"
        warn(f"The {network} overflowed under {cause}, which works in fp16, so it goes on by the direct algorithm.")
        self._go_on_directly(self.route.dtype)

    def _widen(self) -> None:
        for name, weight in self._model.weights.items():
            if not weight.float().isfinite().all():
                raise DecodeError(f"The VAE is damaged: {name} holds NaN or infinity. Download it again.")
        overflowed = f"The {self.direction.network} overflowed {dtype_name(self.route.dtype)}"
        wider = wider_dtype(self.route.dtype, self.route.device)
        if wider is None:
            raise DecodeError(f"{overflowed}. {self._overflow_advice()}")
        warn(f"{overflowed}, so the {self.direction.verb} is redone in {dtype_name(wider)}.")
        try:
            self._go_on_directly(wider)
        except RouteError as error:
            raise DecodeError(f"{overflowed}. {error}") from error
        if not self._planner.allows(self._budget):
            raise OutOfMemoryError(
                f"{overflowed}, and in {dtype_name(wider)} it needs {size_text(self.least_bytes)}. "
                "Raise the VRAM budget to that, or free that much."
            )
