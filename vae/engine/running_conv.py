"""A convolution stage at work: its history, its residuals and its first frame."""

from collections.abc import Sequence

import torch

from ...kernels.conv.layer import ConvOutput
from ...kernels.conv.method import ConvCall, ConvRoute, PackedLayer
from ...kernels.layout.frames import zero_padding
from ..network.recipes import Filters, Pair
from ..network.steps import Conv, FirstFrame
from .pool import Frame
from .running_stage import Place, RunningStage, Values


def _tensors(frames: list[Frame]) -> list[torch.Tensor]:
    return [frame.tensor for frame in frames]


class RunningConv(RunningStage):
    def __init__(
        self,
        place: Place,
        route: ConvRoute,
        layers: Sequence[PackedLayer],
        winograd_scratch: torch.Tensor | None,
        noise: Pair | None,
    ) -> None:
        """`noise` is an (H, W, 1) plane over the outgoing region, and each channel's strength."""
        super().__init__(place)
        stage, incoming, outgoing, _ = place
        assert isinstance(stage.step, Conv)
        self._step, self._route, self._noise = stage.step, route, noise
        self._layers, self._winograd_scratch = layers, winograd_scratch
        self._history_length = layers[0].method.layer.time_taps - 1
        self._corner = (
            outgoing.rows.start // stage.scale - incoming.rows.start,
            outgoing.columns.start // stage.scale - incoming.columns.start,
        )
        self._first_row = incoming.rows.start
        self._history: list[Frame] = []

    def _compute(self, arriving: range, sources: list[Frame], due: range, origins: list[Values]) -> list[Values]:
        step, results = self._step, []
        if arriving.start == 0:
            self._remember(sources[:1] * self._history_length * (step.edges.time == "replicate"))
            sources = sources[self._stage.skipped_frames :]
        first_frame = step.first_frame if 0 in due else None
        if first_frame is FirstFrame.PASSES:
            results.append(self._carried(origins[0]) | {step.target: origins[0][step.source]})
        elif isinstance(first_frame, Filters):
            results += self._convolve(self._layers[1], [], sources[:1], origins[:1])

        origins = origins[len(results) :]
        only_history = len(sources) - len(origins)
        self._remember(sources[:only_history])
        if origins:
            results += self._convolve(self._layers[0], self._history, sources[only_history:], origins)
        self._remember(sources[only_history:])
        if self._is_done:
            self._history = []
        return results[step.frame_split - 1 :] if first_frame is FirstFrame.KEEPS_LAST_PART else results

    def _remember(self, sources: list[Frame]) -> None:
        if sources and self._history_length:
            self._history = (self._history + sources)[-self._history_length :]

    def _made_residual(self, values: Values) -> Frame:
        """In the frame that the output will take."""
        step = self._step
        given = values[step.residual] if step.residual else None
        made = given if given and self._stage.overwrites_residual else self._new_frame()
        if self._noise:
            zero_padding(made.tensor)
            if given:
                torch.addcmul(given.tensor, *self._noise, out=made.tensor)
            else:
                torch.mul(*self._noise, out=made.tensor)
        elif given:
            self._route.enlarge(given.tensor[self._corner[0] :, self._corner[1] :], made.tensor)
        return made

    def _convolve(
        self, packed: PackedLayer, history: list[Frame], sources: list[Frame], origins: list[Values]
    ) -> list[Values]:
        stage, step, layer = self._stage, self._step, packed.method.layer
        if layer.frame_split > 1:
            origins = [values for values in origins for _ in range(layer.frame_split)]
        if self._noise or (step.residual and step.upsample):
            residuals = [self._made_residual(values) for values in origins]
            outputs = [residuals]
        else:
            residuals = [values[step.residual] for values in origins] if step.residual else []
            outputs = [residuals] * stage.overwrites_residual
        while len(outputs) < len(stage.outputs):
            outputs.append([self._new_frame() for _ in origins])

        output = ConvOutput(_tensors(outputs[0]) if stage.keeps_target else [], _tensors(outputs[-1]) * layer.norm)
        inputs = _tensors(history), _tensors(sources), _tensors(residuals)
        packed.convolve(ConvCall(*inputs, output, self._corner, self._winograd_scratch, self._first_row))
        results = list(map(self._carried, origins))
        for name, frames in zip(stage.outputs, outputs, strict=True):
            for index, frame in enumerate(frames):
                results[index][name] = frame
        return results
