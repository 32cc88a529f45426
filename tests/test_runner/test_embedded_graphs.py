"""The graphs inside videos, sounds, WebP pictures and latents."""

import json

import av
import numpy as np
import pytest
from PIL import Image

from support.workflows import EXAMPLES, decoding_graph, node

TEXTS = {
    key: (EXAMPLES / name).read_text().replace("video/Tacit", f"vidéo of the {key}")
    for key, name in (("prompt", "api/decode_latent.json"), ("workflow", "decode_latent.json"))
}
PROMPT, WORKFLOW = TEXTS.values()
SOUND_CODECS = {".flac": "flac", ".mp3": "libmp3lame", ".opus": "libopus"}


def save_media(path, tags):
    # Video Helper Suite's `comment` is one of MP4's own tags.
    options = {"movflags": "use_metadata_tags"} if path.suffix in (".mp4", ".mov") and "comment" not in tags else {}
    with av.open(str(path), "w", options=options) as container:
        container.metadata.update(tags)
        if codec := SOUND_CODECS.get(path.suffix):
            stream = container.add_stream(codec, rate=48000, layout="mono")
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 9600), np.int16), format="s16", layout="mono")
            frame.sample_rate = 48000
        else:
            stream = container.add_stream("libvpx" if path.suffix == ".webm" else "mpeg4", width=16, height=16)
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def save_webp(path, tags):
    exif = Image.Exif()
    for field, (key, text) in zip((0x0110, 0x010F), tags.items(), strict=False):
        exif[field] = f"{key}:{text}".encode()
    Image.new("RGB", (4, 4)).save(path, exif=exif, save_all=True, append_images=[Image.new("RGB", (4, 4), "red")])
    return path


def saved_in(folder, suffix, tags):
    return (save_webp if suffix == ".webp" else save_media)(folder / f"a{suffix}", tags)


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".webm", ".mkv", ".webp", *SOUND_CODECS])
@pytest.mark.parametrize("keys", [["prompt"], ["workflow"], ["prompt", "workflow"]], ids=" and ".join)
def test_the_graph_that_ran_is_read_or_else_the_canvas(tacit_run, suffix, keys):
    path = saved_in(tacit_run.folder, suffix, {key: TEXTS[key] for key in keys})
    assert tacit_run.converted(path) == tacit_run.converted(json.loads(TEXTS[keys[0]]))


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"comment": json.dumps({"prompt": PROMPT, "workflow": json.loads(WORKFLOW)})}, PROMPT),
        ({"comment": json.dumps({"prompt": json.dumps(PROMPT)})}, PROMPT),
        ({"comment": json.dumps({"workflow": json.loads(WORKFLOW)})}, WORKFLOW),
        ({"prompt": json.dumps(PROMPT)}, PROMPT),
        ({"prompt": "null", "workflow": WORKFLOW}, WORKFLOW),
    ],
    ids=["one tag", "one tag, twice encoded", "one tag, canvas alone", "twice encoded", "no prompt"],
)
def test_video_helper_suites_layouts(tacit_run, suffix, tags, expected):
    assert tacit_run.converted(saved_in(tacit_run.folder, suffix, tags)) == tacit_run.converted(json.loads(expected))


@pytest.mark.parametrize("suffix", [".mp4", ".webm", ".webp"])
def test_a_file_without_a_graph_or_cut_off_says_so(tacit_run, suffix):
    path = saved_in(tacit_run.folder, suffix, {"comment": "A holiday"})
    assert "holds no workflow" in tacit_run.refusal(path)
    path.write_bytes(path.read_bytes()[:36])
    assert "damaged" in tacit_run.refusal(path)


def test_another_tag_in_an_old_code_page_does_not_hide_the_graph(tacit_run):
    path = saved_in(tacit_run.folder, ".mp4", {"prompt": PROMPT, "title": "Ferien"})
    path.write_bytes(path.read_bytes().replace(b"Ferien", b"F\xe9rien"))
    assert tacit_run.converted(path) == tacit_run.converted(json.loads(PROMPT))


BRACKETS = "[" + "[]," * 1_000_000 + "[]]"


@pytest.mark.parametrize(("suffix", "key"), [(".mp4", "prompt"), (".mp4", "comment"), (".webp", "workflow")])
def test_the_bracket_limit_holds_inside_any_file(tacit_run, suffix, key):
    path = saved_in(tacit_run.folder, suffix, {key: f'{{"a": {BRACKETS}}}'})
    assert "limit of 1,000,000 opening brackets" in tacit_run.refusal(path)


@pytest.mark.parametrize(
    ("header", "words"),
    [(f'{{"a": {BRACKETS}}}', "1,000,000 opening brackets"), ("{" + " " * 2**24 + "}", "limit of 16 MiB")],
    ids=["brackets", "size"],
)
def test_the_limits_hold_for_a_safetensors_header_itself(tacit_run, header, words):
    assert words in tacit_run.refusal(tacit_run.save("a.latent", len(header).to_bytes(8, "little") + header.encode()))


@pytest.mark.parametrize("container", ["mp4", "webm", "mov"])
def test_the_video_nodes_file_holds_its_graph_unless_metadata_is_disabled(tacit_run, container):
    video = node("TacitDecodeToVideo", samples=["latent", 0], vae=["vae", 0], format=container, filename_prefix="=a")
    graph = decoding_graph() | {"save": video | {"_meta": {"title": '="a"\n動画'}}}
    folders = "--input-dir", tacit_run.folder, "--models-dir", tacit_run.folder
    [saved] = tacit_run.files(graph, "--device", "cpu", "--accelerate")
    assert tacit_run.converted(saved, *folders) == tacit_run.converted(graph)
    assert tacit_run.converted(graph)["save"]["inputs"]["fps"] == 16  # As when a release left it out.
    [bare] = tacit_run.files(graph, "--device", "cpu", "--disable-metadata")
    assert tacit_run(bare, *folders) == 2


def test_a_header_of_too_many_entries_is_refused(tacit_run):
    header = json.dumps({"__metadata__": dict.fromkeys(range(50_001), "")}).encode()
    path = tacit_run.save("a.latent", len(header).to_bytes(8, "little") + header)
    assert "limit of 20,000 tensors" in tacit_run.refusal(path)


def test_an_animation_holds_its_graph_unless_metadata_is_disabled(tacit_run):
    encoding = {"fps": 8, "lossless": True, "quality": 80, "method": "fastest"}
    graph = decoding_graph() | {"save": node("SaveAnimatedWEBP", images=["decode", 0], filename_prefix="é", **encoding)}
    folders = "--input-dir", tacit_run.folder, "--models-dir", tacit_run.folder
    [saved] = tacit_run.files(graph, "--device", "cpu")
    assert tacit_run.converted(saved, *folders) == tacit_run.converted(graph)
    [bare] = tacit_run.files(graph, "--device", "cpu", "--disable-metadata")
    assert tacit_run(bare, *folders) == 2
