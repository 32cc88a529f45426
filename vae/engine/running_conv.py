"""A convolution stage at work: its history, its residuals, its shortcut and its first frame."""

from collections.abc import Mapping, Sequence

import torch

from ...kernels.conv.layer import ConvOutput
from ...kernels.conv.method import ConvCall, ConvRoute, PackedLayer
from ...kernels.layout.frames import zero_padding
from ..network.recipes import Filters, Pair
from ..network.stage import Stage
from ..network.steps import Conv, FirstFrame, Shortcut
from .pool import Frame
from .running_stage import Place, Reads, RunningStage, Values


def _tensors(frames: list[Frame]) -> list[torch.Tensor]:
    return [frame.tensor for frame in frames]


class _Reader:
    """One set of filters on its way along one value: the frames that have just arrived, after its history."""

    def __init__(self, stage: Stage, value: str, of: Conv | Shortcut, layers: Mapping[Filters, PackedLayer]) -> None:
        self._stage, self._value, self._history_length = stage, value, stage.history_lengths[value]
        self._replicates = (of.edges.time if isinstance(of, Conv) else of.time_edge) == "replicate"
        self._layer = layers[of.filters]
        self.first_frame_layer = layers[of.first_frame] if isinstance(of.first_frame, Filters) else None
        self._frames: list[Frame] = []
        self._offset = 0
        """From the number of a frame that is due, to the place of the last one that it reads."""

    def receive(self, arriving: range, frames: list[Values]) -> None:
        new = [values[self._value] for values in frames]
        if arriving.start == 0:
            new = new[:1] * self._history_length * self._replicates + new[self._stage.skipped_frames :]
        self._frames += new
        self._offset = len(self._frames) - arriving.stop + self._stage.look_ahead

    def call_for(self, due: range) -> tuple[PackedLayer, list[Frame], list[Frame]]:
        """The layer, the history and the frames."""
        first = due[0] + self._offset
        frames = self._frames[first : due[-1] + self._offset + 1]
        if due[0] == 0 and self.first_frame_layer:
            return self.first_frame_layer, [], frames
        return self._layer, self._frames[max(0, first - self._history_length) : first], frames

    def read_for(self, due: range) -> tuple[int, ...]:
        _, history, frames = self.call_for(due)
        return tuple(frame.serial for frame in history + frames)

    def sees_only_change(self) -> bool:
        """Then no output repeats, nor can the next. That is the usual case, and quick to tell."""
        return self._history_length > 0 and len({frame.serial for frame in self._frames}) == len(self._frames)

    def keep_history(self, wanted: bool) -> None:
        self._frames = self._frames[-self._history_length :] if wanted and self._history_length else []


class RunningConv(RunningStage):
    def __init__(
        self,
        place: Place,
        route: ConvRoute,
        layers: Sequence[PackedLayer],
        workspace: torch.Tensor | None,
        noise: Pair | None,
    ) -> None:
        """`noise` is an (H, W, 1) plane over the outgoing region, and each channel's strength."""
        super().__init__(place)
        stage, incoming, outgoing, *_ = place
        step = stage.step
        assert isinstance(step, Conv)
        self._step, self._route, self._noise, self._workspace = step, route, noise, workspace
        packed = dict(zip(stage.layers, layers, strict=True))
        self._readers = [_Reader(stage, step.source, step, packed)]
        if step.shortcut and step.residual:
            self._readers.append(_Reader(stage, step.residual, step.shortcut, packed))
        self._corner = (
            outgoing.rows.start * stage.stride // stage.scale - incoming.rows.start,
            outgoing.columns.start * stage.stride // stage.scale - incoming.columns.start,
        )
        self._first_row, self._band = incoming.rows.start, place.band
        square = stage.square_start or 0
        self._square = square - incoming.rows.start, square - incoming.columns.start

    def _compute(self, arriving: range, frames: list[Values], due: range, origins: list[Values]) -> list[Values]:
        step, results, is_first = self._step, [], 0 in due
        for reader in self._readers:
            reader.receive(arriving, frames)
        if is_first and step.first_frame is FirstFrame.PASSES:
            results = [self._carried(origins[0]) | {step.target: origins[0][step.source]}]
        elif is_first and any(reader.first_frame_layer for reader in self._readers):
            results = self._convolve(due[:1], origins[:1])

        if results:
            due, origins = due[1:], origins[1:]
        if origins and self._readers[0].sees_only_change():
            self._forget_last_frame()
            results += self._convolve(due, origins)
        elif origins:
            results += self._unless_repeated(
                origins,
                lambda index: self._read_for(due[index : index + 1], origins[index]),
                lambda part: self._convolve(due[part], origins[part]),
            )
        for reader in self._readers:
            reader.keep_history(not self._is_done)
        return (
            results[step.frame_split - 1 :] if is_first and step.first_frame is FirstFrame.KEEPS_LAST_PART else results
        )

    def _read_for(self, due: range, values: Values) -> Reads:
        convolved = tuple(reader.read_for(due) for reader in self._readers)
        return (*convolved, (values[self._step.residual].serial,)) if self._step.residual else convolved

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

    def _through_shortcut(self, due: range) -> list[Frame]:
        """In the frames that the output will take."""
        packed, history, sources = self._readers[1].call_for(due)
        made = [self._new_frame() for _ in due]
        packed.convolve(
            ConvCall(_tensors(history), _tensors(sources), [], ConvOutput(_tensors(made), []), self._corner)
        )
        return made

    def _convolve(self, due: range, origins: list[Values]) -> list[Values]:
        packed, history, sources = self._readers[0].call_for(due)
        stage, step, layer = self._stage, self._step, packed.method.layer
        if layer.frame_split > 1:
            origins = [values for values in origins for _ in range(layer.frame_split)]
        if step.shortcut:
            residuals = self._through_shortcut(due)
            outputs = [residuals]
        elif self._noise or (step.residual and step.upsample and not packed.method.enlarges_residuals):
            residuals = [self._made_residual(values) for values in origins]
            outputs = [residuals]
        else:
            residuals = [values[step.residual] for values in origins] if step.residual else []
            outputs = [residuals] * stage.overwrites_residual
        while len(outputs) < len(stage.outputs):
            outputs.append([self._new_frame() for _ in origins])

        output = ConvOutput(_tensors(outputs[0]) if stage.keeps_target else [], _tensors(outputs[-1]) * layer.norm)
        inputs = _tensors(history), _tensors(sources), _tensors(residuals)
        if band := self._band:
            band = band._replace(totals=band.totals[stage.frames_after(due[0]) - self._wanted.start :])
        place = self._first_row, band, self._ends_pair(due[0] + stage.look_ahead)
        packed.convolve(ConvCall(*inputs, output, self._corner, self._workspace, *place, square=self._square))
        results = list(map(self._carried, origins))
        for name, frames in zip(stage.outputs, outputs, strict=True):
            for index, frame in enumerate(frames):
                results[index][name] = frame
        return results
