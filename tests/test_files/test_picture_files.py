"""Reading pictures, animations and folders."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from comfyui_tacit import InputError
from comfyui_tacit.files.clips import find_clips, open_clip

from support.media import moving_colours, noise, write_animation, write_pictures, write_video

FRAMES = moving_colours(12, 8, 12)
RGB, GREY = FRAMES[0], FRAMES[0, :, :, :1]
RGBA = np.concatenate([RGB, GREY], axis=-1)


def levels(clip):
    return (clip.whole() * 255).round().numpy()


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.bmp", Image.fromarray(RGB), RGB),
        ("alpha.png", Image.fromarray(RGBA), RGBA),
        ("palette.png", Image.fromarray(RGB).quantize(), RGB),
        ("grey.png", Image.fromarray(GREY[..., 0]), GREY.repeat(3, -1)),
        ("grey and alpha.png", Image.fromarray(GREY.repeat(2, -1)), GREY.repeat(4, -1)),
        ("16 bits.png", Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), GREY.repeat(3, -1)),
        ("floats.tiff", Image.fromarray(GREY[..., 0] / np.float32(255)), GREY.repeat(3, -1)),
        ("print.tiff", Image.fromarray(RGB).convert("CMYK"), RGB),
    ],
)
def test_every_kind_of_picture_gives_its_colours(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    assert np.array_equal(levels(open_clip(tmp_path / name)), expected[None])


def test_a_palettes_transparency_becomes_alpha(tmp_path):
    image = Image.fromarray(RGB).quantize()
    image.save(tmp_path / "a.png", transparency=0)
    assert np.array_equal(levels(open_clip(tmp_path / "a.png"))[0, ..., 3] == 0, np.array(image) == 0)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff"])
def test_a_photo_is_turned_upright(tmp_path, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(RGB).save(tmp_path / name, exif=exif, quality=100 if name != "a.tiff" else None, subsampling=0)
    assert np.abs(levels(open_clip(tmp_path / name)) - np.rot90(RGB, -1)).mean() < 3


@pytest.mark.parametrize(("name", "options"), [("a.gif", {}), ("a.webp", {}), ("a.png", {"default_image": True})])
def test_an_animation_is_a_clip_that_can_be_read_again(tmp_path, name, options):
    clip, shown = open_clip(write_animation(tmp_path / name, FRAMES, **options)), FRAMES[len(options) :]
    assert np.array_equal(levels(clip)[..., :3], shown)
    assert all(np.array_equal(clip[frame][..., :3], shown[frame]) for frame in (7, 8, 2))
    assert not clip.remarks


def test_pages_previews_and_pauses_are_no_frames(tmp_path):
    pages = open_clip(write_animation(tmp_path / "a.tiff", FRAMES[:3]))
    assert (pages.shape[0], pages.remarks) == (1, ["Only the first of its 3 pages is read."])
    assert open_clip(write_animation(tmp_path / "a.mpo", FRAMES[:2])).shape[0] == 1
    assert "shown longer" in open_clip(write_animation(tmp_path / "a.gif", FRAMES[:2], duration=[40, 400])).remarks[0]


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.webp", "a.mpo"])
def test_a_cut_off_picture_is_refused(tmp_path, name):
    path = write_animation(tmp_path / name, noise(1 if name == "a.mpo" else 3))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match=r"cut.off or damaged"):
        open_clip(path)


@pytest.mark.parametrize("value", [np.nan, 255])
def test_floats_of_an_unknown_scale_are_refused(tmp_path, value):
    Image.new("F", (8, 8), value).save(tmp_path / "a.tiff")
    with pytest.raises(InputError, match=r"outside 0\.\.1\."):
        open_clip(tmp_path / "a.tiff")


def test_numbered_frames_are_one_clip_in_natural_order(tmp_path):
    # One frame has alpha, and the others are opaque.
    frames = [RGBA, *FRAMES[1:]]
    [files], summary = find_clips(write_pictures(tmp_path / "shot", [f"{n}.png" for n in range(1, 13)], frames))
    clip = files.open()
    assert files.name == "shot"
    assert np.array_equal(levels(clip)[..., :3], FRAMES)
    assert np.array_equal(levels(clip)[:2, 0, 0, 3], [RGBA[0, 0, 3], 255])
    assert "1.png to 12.png are one clip of 12 frames. `--pictures stills`" in summary


@pytest.mark.parametrize(
    ("names", "pictures", "frames_by_name"),
    [
        ("a_00000.png a_00001.png b_00000.png b_00001.png c.png", "auto", {"a": 2, "b": 2, "c": 1}),
        ("IMG_4031.JPG IMG_4032.JPG", "auto", {"IMG_4031": 1, "IMG_4032": 1}),
        ("ComfyUI_00001_.png ComfyUI_00002_.png", "auto", {"ComfyUI_00001_": 1, "ComfyUI_00002_": 1}),
        ("ComfyUI_00001_.png ComfyUI_00005_.png", "clip", {"folder": 2}),
        ("1.png 2.png", "stills", {"1": 1, "2": 1}),
    ],
)
def test_what_a_folder_means(tmp_path, names, pictures, frames_by_name):
    folder = write_pictures(tmp_path / "folder", names.split(), FRAMES[: len(names.split())])
    assert {clip.name: clip.open().shape[0] for clip in find_clips(folder, pictures).clips} == frames_by_name


def test_videos_and_animations_stay_apart_and_other_files_are_named(tmp_path):
    for number in (1, 2):
        write_video(tmp_path / f"v{number}.MP4", FRAMES[:1])
        write_animation(tmp_path / f"g{number}.gif", FRAMES[:2])
    for name in ("v1.txt", "._v1.MP4"):
        (tmp_path / name).write_text("no video")
    (tmp_path / "more.png").mkdir()
    clips, summary = find_clips(tmp_path)
    assert [clip.name for clip in clips] == ["g1", "g2", "v1", "v2"]
    assert summary == f"{tmp_path}: 4 files get a latent each. Left out: more.png, v1.txt."


@pytest.mark.parametrize(
    ("last", "pixels", "words"),
    [("a3.png", RGB, "number 2 should come there"), ("a2.png", RGB[:4], "is 12x8 and a2.png is 12x4")],
)
def test_a_doubtful_series_is_refused(tmp_path, last, pixels, words):
    write_pictures(tmp_path, ["a0.png", "a1.png", last], [RGB, RGB, pixels])
    with pytest.raises(InputError, match=f"{words}.*--pictures stills"):
        find_clips(tmp_path).clips[0].open()


def test_a_picture_past_pillows_limit_is_refused_with_that_limit(tmp_path, monkeypatch):
    Image.new("RGB", (50, 50)).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(InputError, match="limit of 2,000 pixels"):
        open_clip(tmp_path / "a.png")
