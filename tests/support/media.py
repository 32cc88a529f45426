"""Small videos and pictures whose pixels are known."""

import struct

import av
import numpy as np
from PIL import Image

# The shares of red and blue in brightness, and FFmpeg's tag.
MATRICES = {"bt601": (0.299, 0.114, 6), "bt709": (0.2126, 0.0722, 1), "bt2020": (0.2627, 0.0593, 9)}


def moving_colours(frames=5, height=16, width=24):
    """(F, H, W, 3) uint8, smooth enough for a codec. No two frames, corners or channels are alike."""
    time, y, x = np.meshgrid(*(np.linspace(0, 1, count) for count in (frames, height, width)), indexing="ij")
    return np.stack([190 + 40 * x, 60 + 50 * y, 30 + 150 * time], axis=-1).round().astype(np.uint8)


def noise(frames, height=32, width=32):
    return np.random.default_rng(0).integers(0, 256, (frames, height, width, 3), np.uint8)


def _yuv_frame(rgb, matrix, full_range):
    """By the standard's formula, so that FFmpeg's converter is not checked against itself."""
    (red_share, blue_share, _), (red, green, blue) = MATRICES[matrix], np.moveaxis(rgb / 255, -1, 0)
    luma = red_share * red + (1 - red_share - blue_share) * green + blue_share * blue
    black, luma_span, chroma_span = (0, 255, 255) if full_range else (16, 219, 224)
    chroma = [128 + chroma_span * (c - luma) / (2 - 2 * share) for c, share in ((blue, blue_share), (red, red_share))]
    planes = np.stack([black + luma_span * luma, *chroma]).round().astype(np.uint8)
    return av.VideoFrame.from_ndarray(planes, format="yuv444p")


def write_video(
    path, frames, codec="libx264", pixel_format="yuv420p", *, matrix=None, full_range=False, tags=None,
    options=None, muxing=None, sound=None, first_time=0,
):  # fmt: skip
    """`tags` are set on the codec. `sound` is (channels, samples) at 8 kHz."""
    with av.open(str(path), "w", container_options=muxing or {}) as container:
        stream = container.add_stream(codec, rate=25, options={"crf": "4"} | (options or {}))
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixel_format
        for name, value in (tags or {}).items():
            setattr(stream.codec_context, name, value)
        if sound is not None:
            track = container.add_stream("aac", rate=8000, layout="stereo")
            samples = av.AudioFrame.from_ndarray(sound, format="fltp", layout="stereo")
            samples.sample_rate, samples.pts = 8000, 0
            container.mux([*track.encode(samples), *track.encode()])
        for time, pixels in enumerate(frames, first_time):
            source = {3: "rgb24", 4: "rgba"}[pixels.shape[-1]] if pixels.dtype == np.uint8 else "rgb48le"
            frame = _yuv_frame(pixels, matrix, full_range) if matrix else av.VideoFrame.from_ndarray(pixels, source)
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def set_display_matrix(path, a, b, c, d):
    """In an MP4's track header, as a phone does. It shows (x, y) at (ax + cy, bx + dy)."""
    content = bytearray(path.read_bytes())
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, *(n << 16 for n in (a, b, 0, c, d)))
    path.write_bytes(content)
    return path


def write_pictures(folder, names, frames):
    folder.mkdir(exist_ok=True)
    for name, pixels in zip(names, frames, strict=True):
        Image.fromarray(pixels).save(folder / name)
    return folder


def write_animation(path, frames, **options):
    first, *rest = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=rest, **{"duration": 40, "lossless": True} | options)
    return path
