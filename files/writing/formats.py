"""The containers and codecs that can be written, and the check of a user's choice among them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...errors import InputError


@dataclass(frozen=True)
class Codec:
    title: str
    encoder: str
    options: Mapping[str, str] = field(default_factory=dict)
    default_crf: int | None = None
    """None if it has no such setting."""
    max_crf: int = 51
    sides: range = range(2, 16385, 2)
    nvenc: str | None = None
    """NVIDIA's encoder for the same format."""


CODECS = {
    # Twice as fast as x264's default preset, for files of the same size.
    # Its fastest rate control, for AVX-512, reads unset memory, so the same frames would give different files.
    "h264": Codec("H.264", "libx264", {"preset": "faster", "x264-params": "cpu-independent=1"}, 16, nvenc="h264_nvenc"),
    # x265 accepts narrower frames, and then writes beyond its buffers.
    "h265": Codec(
        "H.265", "libx265", {"preset": "fast", "x265-params": "log-level=error"}, 18,
        sides=range(64, 8193, 2), nvenc="hevc_nvenc",
    ),
    "av1": Codec("AV1", "libsvtav1", {"preset": "8"}, 22, 63, range(64, 8193, 2), "av1_nvenc"),
    "vp9": Codec("VP9", "libvpx-vp9", {"b": "0", "row-mt": "1", "cpu-used": "2"}, 20, 63, range(1, 65536)),
    "prores": Codec("ProRes", "prores_ks", {"vendor": "apl0"}),
    "webp": Codec("WebP", "libwebp_anim", {"quality": "90"}, sides=range(1, 16384)),
}  # fmt: skip
_NVENC = "_nvenc"
CODEC_NAMES = (
    "auto",
    *(name for name in CODECS if name != "webp"),
    *(name + _NVENC for name, codec in CODECS.items() if codec.nvenc),
)
MAX_CRF = max(codec.max_crf for codec in CODECS.values())
BIT_DEPTHS = (8, 10)


@dataclass(frozen=True)
class Container:
    codecs: tuple[str, ...]
    """The first is the default."""
    options: Mapping[str, str] = field(default_factory=dict)
    sound_codec: str | None = None


# Without the second flag, these drop every tag whose name they do not know.
_MOVIE_FLAGS = {"movflags": "+faststart+use_metadata_tags"}
CONTAINERS = {
    "mp4": Container(("h264", "h265", "av1"), _MOVIE_FLAGS, "aac"),
    # Matroska would otherwise get random ids, and the same frames would never give the same file.
    "webm": Container(("vp9", "av1"), {"fflags": "+bitexact"}, "libopus"),
    "webp": Container(("webp",), {"loop": "0"}),
    "mov": Container(("prores", "h264", "h265"), _MOVIE_FLAGS, "pcm_s16le"),
}


@dataclass(frozen=True)
class VideoSettings:
    """As the user chose them."""

    codec: str = "auto"
    crf: int | None = None
    bit_depth: int = 8

    @property
    def wants_nvenc(self) -> bool:
        return self.codec.endswith(_NVENC)

    def codec_in(self, container: str) -> str:
        return CONTAINERS[container].codecs[0] if self.codec == "auto" else self.codec.removesuffix(_NVENC)

    def pixel_format(self, container: str, has_alpha: bool = False) -> str:
        """It has alpha only if the codec holds that."""
        name = self.codec_in(container)
        if name == "webp":
            return "bgra"
        if name == "prores":
            return "yuva444p10le" if has_alpha else "yuv422p10le"
        if self.bit_depth == 10:
            return "yuv420p10le"
        return "yuva420p" if has_alpha and name == "vp9" else "yuv420p"

    def check(self, container: str) -> None:
        if self.codec not in CODEC_NAMES:
            raise InputError(f"There is no codec {self.codec!r}. Choose one of: {', '.join(CODEC_NAMES)}.")
        if self.bit_depth not in BIT_DEPTHS:
            raise InputError(f"Videos are not written with {self.bit_depth} bits. Choose 8 or 10.")
        name = self.codec_in(container)
        codec = CODECS[name]
        if name not in CONTAINERS[container].codecs:
            fitting = " or ".join(other for other, held in CONTAINERS.items() if name in held.codecs)
            raise InputError(f"{container} does not hold {codec.title}. Write {fitting}, or leave the codec on auto.")
        if self.crf is not None and codec.default_crf is None:
            raise InputError(f"{codec.title} has no crf. Leave that at its default, or choose another codec.")
        if self.crf is not None and not 0 <= self.crf <= codec.max_crf:
            raise InputError(f"{codec.title} has no crf {self.crf}. Choose one from 0, the best, to {codec.max_crf}.")
        if name == "webp" and self.bit_depth != 8:
            raise InputError("WebP holds only 8 bits. Write mp4 for 10.")
        _check_installed(codec, self.pixel_format(container))

    def check_size(self, container: str, width: int, height: int) -> None:
        codec = CODECS[self.codec_in(container)]
        sides, size = codec.sides, f"{width}x{height}"
        if max(width, height) > sides[-1]:
            raise InputError(f"{codec.title} holds at most {sides[-1]} pixels a side, not {size}. Write PNGs.")
        if min(width, height) < sides[0]:
            raise InputError(f"{codec.title} needs at least {sides[0]} pixels a side, not {size}. Write VP9 in WebM.")
        if width not in sides or height not in sides:
            raise InputError(f"{codec.title} holds only even sizes, not {size}. Write VP9 in WebM.")


def _check_installed(codec: Codec, pixel_format: str) -> None:
    import av

    if codec.encoder not in av.codecs_available:
        raise InputError(f"This PyAV has no {codec.encoder}. Choose another codec, or run `pip install -U av`.")
    if pixel_format not in (known.name for known in av.Codec(codec.encoder, "w").video_formats or ()):
        raise InputError(f"This PyAV cannot write {codec.title} as {pixel_format}. Choose 8 bits, or the codec av1.")
