"""What was written for a release, or saved by one, still works. support/releases.py records a release."""

import copy
import functools
import math
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image
from safetensors.numpy import load_file

from comfyui_tacit import NODE_CLASS_MAPPINGS, load_vae
from comfyui_tacit.cli import main
from comfyui_tacit.comfyui import host
from comfyui_tacit.demo.files import VAE_FILE
from comfyui_tacit.files.latent_file import load_latent

from support.node_calls import outputs_of
from support.releases import RELEASED, interface

# The only defaults that may change, as (name, from, to): in the library, the command and the nodes alike.
CHANGED_DEFAULTS = [("algorithm", "direct", "auto"), ("fps", 16.0, 0.0)]

RELEASES = sorted(path.name for path in RELEASED.iterdir() if path.is_dir())
each_release = pytest.mark.parametrize("release", RELEASES)


@functools.cache
def recorded(release, name):
    return yaml.safe_load((RELEASED / release / f"{name}.yaml").read_text())


def bound(traits, key, unbounded):
    return unbounded if traits.get(key) is None else traits[key]


def broken_traits(name, old, new):
    for key in ("position", "type", "name", "layout", "repeats", "default"):
        allowed = key == "default" and (name.removeprefix("--"), old.get(key), new.get(key)) in CHANGED_DEFAULTS
        if key in old and (key not in new or new[key] != old[key]) and not allowed:
            yield key
    if new.get("required") and not old.get("required"):
        yield "required"
    if "choices" in new and not ("choices" in old and set(old["choices"]) <= set(new["choices"])):
        yield "choices"
    if not set(new.get("refuses", [])) <= set(old.get("refuses", [])):
        yield "refuses"
    yield from (key for key in ("min", "fewest") if bound(new, key, -math.inf) > bound(old, key, -math.inf))
    yield from (key for key in ("max", "most") if bound(new, key, math.inf) < bound(old, key, math.inf))


def breaks(released, today):
    for owner, olds in released.items():
        if owner not in today:
            yield f"{owner} is gone"
            continue
        news = today[owner]
        yield from (f"{owner}: {name} is gone" for name in olds if name not in news)
        for name, new in news.items():
            if name in olds:
                for key in broken_traits(name, olds[name], new):
                    yield f"{owner}: {name} had {key} {olds[name].get(key)}, and has {new.get(key)}"
            elif new.get("required"):
                yield f"{owner}: {name} is new and required"


def without_newer_inputs(graph, released):
    """A widget that came later gets its default when a canvas is converted."""
    for node in graph.values():
        if known := released.get(f"{node['class_type']} inputs"):
            node["inputs"] = {name: value for name, value in node["inputs"].items() if name in known}
    return graph


def assert_within(tolerance, actual, expected):
    # torch.testing takes seconds to make its first comparison.
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.abs(actual - expected).max() <= tolerance


@pytest.fixture(scope="module")
def today():
    return interface()


@pytest.fixture
def stored(release, tacit_run):
    """The release's files, in the folder of `tacit_run`."""
    return shutil.copytree(RELEASED / release, tacit_run.folder, dirs_exist_ok=True)


@each_release
def test_the_library_the_commands_and_the_nodes_take_what_they_took(release, today):
    broken = list(breaks(recorded(release, "interface"), today))
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(("release", "name"), [(r, name) for r in RELEASES for name in recorded(r, "converted")])
def test_a_saved_graph_converts_as_it_did(release, name, stored, tacit_run):
    graph = tacit_run.converted(stored / "graphs" / name, "--input-dir", stored, "--models-dir", stored)
    assert without_newer_inputs(graph, recorded(release, "interface")) == recorded(release, "converted")[name]


@each_release
def test_the_graph_in_a_saved_picture_makes_that_picture_again(stored, tacit_run):
    picture = stored / "graphs" / "picture.png"
    files = tacit_run.files(picture, "--input-dir", stored, "--models-dir", stored, "--device", "cpu")
    with Image.open(picture) as old, Image.open(min(path for path in files if path.suffix == ".png")) as new:
        assert_within(1, np.asarray(new, float), np.asarray(old, float))


@each_release
def test_a_saved_latent_opens_whole(stored):
    expected = load_file(stored / "demo.latent")["latent_tensor"].astype("float32")
    assert_within(0, load_latent(stored / "demo.latent").numpy(), expected)


@each_release
def test_saved_frames_open_whole(stored, monkeypatch):
    monkeypatch.setattr(host, "input_folder", lambda: stored)
    frames, _ = outputs_of(NODE_CLASS_MAPPINGS["TacitLoadTensor"], file="frames.safetensors")
    assert_within(0, frames.numpy(), load_file(stored / "frames.safetensors")["frames"])


@each_release
def test_the_command_and_the_library_decode_a_saved_latent_to_the_same_frames(stored):
    latent, output = stored / "demo.latent", stored / "again.safetensors"
    expected = load_file(stored / "frames.safetensors")["frames"]
    assert main(["decode", str(latent), "--vae", str(VAE_FILE), "--device", "cpu", "-o", str(output)]) == 0
    assert_within(1e-4, load_file(output)["frames"], expected)
    assert_within(1e-4, load_vae(VAE_FILE, "cpu").decode(load_latent(latent)).numpy(), expected)


def breaks_after(owner, name, traits):
    """Between a release and a copy of it in which `name` has these traits. None removes `name`, or its owner."""
    released = recorded("19c70f9", "interface")
    altered = copy.deepcopy(released)
    if name is None:
        del altered[owner]
    elif traits is None:
        del altered[owner][name]
    else:
        altered.setdefault(owner, {}).setdefault(name, {}).update(traits)
    return list(breaks(released, altered))


@pytest.mark.parametrize(
    ("owner", "name", "traits", "words"),
    [
        ("Decoder.stream", None, None, "Decoder.stream is gone"),
        ("load_vae", "dtype", None, "dtype is gone"),
        ("load_vae", "dtype", {"position": 3}, "had position 2"),
        ("load_vae", "family", {"required": True, "position": 3}, "new and required"),
        ("Decoder.decode", "seed", {"default": 1}, "had default 0"),
        ("Decoder.decode", "algorithm", {"default": "winograd"}, "had default direct"),
        ("tacit decode", "-o", None, "-o is gone"),
        ("tacit decode", "--fps", {"required": True}, "had required"),
        ("tacit decode", "--fps", {"refuses": ["30000/1001"]}, "had refuses"),
        ("tacit decode", "--device", {"choices": ["cpu"]}, "had choices None"),
        ("tacit decode", "argument 0", {"most": 1}, "had most None"),
        ("tacit run", "--set", {"repeats": False}, "had repeats"),
        ("TacitVAEDecode inputs", "route", {"choices": ["auto"]}, "had choices"),
        ("TacitVAEDecode inputs", "route", {"position": 3}, "had position 2"),
        ("TacitVAEDecode inputs", "vram_budget", {"min": 0.5}, "had min"),
        ("TacitVAEDecode inputs", "vram_budget", {"max": 80}, "had max"),
        ("TacitVAEDecode inputs", "decoder_seed", {"layout": ["control_after_generate"]}, "had layout"),
        ("TacitVAEDecode function", "decoder_seed", None, "decoder_seed is gone"),
        ("TacitVAEDecode", "output 0", {"type": "VIDEO"}, "had type IMAGE"),
        ("TacitConv3d", "output 1", {"name": "text"}, "had name report"),
        ("TacitDecodeToVideo inputs", "format", {"default": "auto"}, "had default mp4"),
    ],
)
def test_a_change_that_breaks_a_user_is_named(owner, name, traits, words):
    [message] = breaks_after(owner, name, traits)
    assert words in message


@pytest.mark.parametrize(
    ("owner", "name", "traits"),
    [
        ("Autoencoder.encode", "frames", {"required": True, "position": 1}),
        ("Decoder.decode", "progress", {"default": None}),
        ("Decoder.decode", "algorithm", {"default": "auto"}),
        ("tacit decode", "--algorithm", {"default": "auto", "choices": ["auto", "direct", "winograd"]}),
        ("tacit decode", "--vae", {"required": False, "default": None}),
        ("tacit decode", "--quiet", {"default": False}),
        ("TacitVAEDecode inputs", "tiles", {"position": 6, "type": "INT", "default": 0}),
        ("TacitVAEDecode inputs", "vram_budget", {"min": -1, "max": 2048}),
    ],
)
def test_an_addition_breaks_nobody(owner, name, traits):
    assert breaks_after(owner, name, traits) == []
