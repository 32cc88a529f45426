"""Runs the conv3d calls of somebody else's network on the kernels. It sees their operands as they finally are."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ...errors import InputError, RouteError, first_line
from ...log import warn_once
from ..conv.kernel_route import KernelRoute
from ..layout.tensors import as_autocast_wants, is_compiling
from ..routes import KERNEL_ROUTES, check_route_name, first_prepared, first_ready
from ..runtime.card import card_of
from ..runtime.cuda_errors import is_cudnn_fault, killed_the_context
from ..runtime.out_of_memory import is_out_of_memory
from .arguments import Call, Padding, Sizes, checked_call, with_layout
from .choice import route_that_beats_stock
from .function import on_kernels, why_only_torch_can


class _Arguments(NamedTuple):
    """As `torch.conv3d` names and orders them."""

    input: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    stride: Sizes = 1
    padding: Padding = 0
    dilation: Sizes = 1
    groups: int = 1

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor in (self.input, self.weight, self.bias) if tensor is not None]

    @property
    def signature(self) -> Hashable:
        """Calls that share it take the same route."""
        layouts = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in self.tensors]
        return *layouts, as_autocast_wants(self.input[:0]).dtype, str(self[3:])


def _cudnn_arguments(
    input: torch.Tensor, weight: torch.Tensor, padding: Sizes, stride: Sizes, dilation: Sizes, groups: int,
    *_switches: bool, **_named_switches: bool,
) -> _Arguments:  # fmt: skip
    return _Arguments(input, weight, None, stride, padding, dilation, groups)


_READERS: dict[Any, Callable[..., _Arguments]] = {torch.conv3d: _Arguments, torch.cudnn_convolution: _cudnn_arguments}


class _Choice(NamedTuple):
    kernels: KernelRoute
    channels_last: bool
    stock_has_failed: bool = False


def _torch_gives_channels_last(call: Call) -> bool:
    """That depends on both operands and on the backend, and the caller may rely on it to take a view."""
    axes = call.problem.axes
    backend = torch._C._select_conv_backend(
        call.x, call.weight, call.bias, [axis.stride for axis in axes], [max(pair) for pair in call.padding],
        [axis.dilation for axis in axes], False, [0, 0, 0], call.problem.groups,
    )  # fmt: skip
    return torch._C._conv_determine_backend_memory_format(call.x, call.weight, backend) == torch.channels_last_3d


def _checked(arguments: _Arguments) -> Call | None:
    """None for a call that torch should serve, or refuse in its own words."""
    try:
        return checked_call(*arguments, padding_mode="zeros")
    except InputError:
        return None


def _prepared(kernels: KernelRoute, call: Call) -> _Choice:
    channels_last = _torch_gives_channels_last(call)
    kernels.prepare_clip(with_layout(call, channels_last).problem)
    return _Choice(kernels, channels_last)


def _first_choice(names: Iterable[str], call: Call) -> _Choice | None:
    outcome = first_prepared(names, call.x.device, call.x.dtype, functools.partial(_prepared, call=call))
    for name, cause in outcome.faults.items():
        warn_once(f"Route {name} cannot run: {cause}")
    return _prepared(outcome.result, call) if outcome.result else None


def _kernels_may_help(error: RuntimeError) -> bool:
    return (is_cudnn_fault(error) or is_out_of_memory(error)) and not killed_the_context(error)


class Conv3dMode(TorchFunctionMode):
    """A forced route serves every conv3d call on this thread, or raises.

    `auto` takes only those that the kernels do faster, and those on which torch fails. The rest are made as they came.
    """

    def __init__(self, route: str) -> None:
        super().__init__()
        check_route_name(route)
        self._route = route
        self._choices: dict[Hashable, _Choice | None] = {}
        self.calls_by_route: collections.Counter[str] = collections.Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or func not in _READERS or "out" in kwargs:
            return func(*args, **kwargs)
        arguments = _READERS[func](*args, **kwargs)
        if arguments.weight.ndim != 5:
            return func(*args, **kwargs)
        as_called = functools.partial(func, *args, **kwargs)
        if self._route == "torch" or why_only_torch_can(arguments.tensors, self._route):
            return self._on_torch(as_called)
        return self._convolve(arguments, as_called)

    def _convolve(self, arguments: _Arguments, as_called: Callable[[], torch.Tensor]) -> torch.Tensor:
        signature, choice = arguments.signature, None
        try:
            if signature not in self._choices:
                self._choices[signature] = self._choose(arguments)
            if choice := self._choices[signature]:
                return self._on_kernels(choice, arguments)
        except (RouteError, torch.cuda.OutOfMemoryError) as error:
            if self._route != "auto" or (choice and choice.stock_has_failed):
                raise
            if isinstance(error, RouteError):
                warn_once(f"torch runs a convolution in the kernels' place, since {error}")
        try:
            return self._on_torch(as_called)
        except RuntimeError as error:
            call = _checked(arguments) if _kernels_may_help(error) else None
            if not (call and (choice := _first_choice(KERNEL_ROUTES, call))):
                raise
            cause = "ran out of memory" if is_out_of_memory(error) else f"failed ({first_line(error)})"
        self._choices[signature] = choice._replace(stock_has_failed=True)
        output = self._on_kernels(choice, arguments)
        warn_once(f"torch's conv3d {cause}, so route {choice.kernels.name} runs it instead.")
        return output

    def _choose(self, arguments: _Arguments) -> _Choice | None:
        call = _checked(arguments)
        if call is None:
            return None
        device, dtype = call.x.device, call.x.dtype
        if self._route != "auto":
            kernels = first_ready(self._route, device, dtype, functools.partial(_prepared, call=call))
            return _prepared(kernels, call) if kernels else None
        card = card_of(device)
        name = route_that_beats_stock(call.problem, card, dtype) if card else None
        return _first_choice([name], call) if name else None

    def _on_kernels(self, choice: _Choice, arguments: _Arguments) -> torch.Tensor:
        call = with_layout(checked_call(*arguments, padding_mode="zeros"), choice.channels_last)
        output = on_kernels(choice.kernels, call)
        self.calls_by_route[choice.kernels.name] += 1
        return output.squeeze(0) if call.added_dims else output

    def _on_torch(self, as_called: Callable[[], torch.Tensor]) -> torch.Tensor:
        output = as_called()
        self.calls_by_route["torch"] += 1
        return output
