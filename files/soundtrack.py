"""Sound for a video file, encoded in step with the frames."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from ..errors import InputError

_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1"}
_FALLBACK_RATE = 48000  # Every codec takes it.
_BITS_PER_CHANNEL_SECOND = 96_000


@dataclass(frozen=True)
class Soundtrack:
    samples: torch.Tensor
    """(channels, samples). Beyond -1..1 they are clipped, since the AAC encoder can hang on them."""
    rate: int

    def __post_init__(self) -> None:
        if len(self.samples) not in _LAYOUTS:
            raise InputError(f"The audio has {len(self.samples)} channels. Mix it down to mono, stereo or 5.1.")
        if not self.samples.isfinite().all():
            raise InputError("The audio holds NaN or infinity. Look at the node that made it.")


class SoundEncoder:
    def __init__(self, container: Any, codec: str, sound: Soundtrack) -> None:
        import av

        self._sound, self._layout, self._done = sound, _LAYOUTS[len(sound.samples)], 0
        rate = sound.rate if sound.rate in (av.Codec(codec, "w").audio_rates or ()) else _FALLBACK_RATE
        self._stream = container.add_stream(codec, rate=rate, layout=self._layout)
        self._stream.codec_context.bit_rate = _BITS_PER_CHANNEL_SECOND * len(sound.samples)

    def packets_until(self, seconds: Fraction) -> list[Any]:
        import av

        piece = self._sound.samples[:, self._done : round(seconds * self._sound.rate)]
        if not piece.numel():
            return []
        planes = piece.detach().to("cpu", torch.float32).clamp(-1, 1).contiguous().numpy()
        frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout=self._layout)
        frame.sample_rate, frame.time_base, frame.pts = self._sound.rate, Fraction(1, self._sound.rate), self._done
        self._done += piece.shape[1]
        return self._stream.encode(frame)

    def last_packets(self) -> list[Any]:
        return self._stream.encode()
