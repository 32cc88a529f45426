"""What `load_vae` gives a library user: state dicts, progress, cancelling, pickling and errors."""

import json
import pickle
import re
import subprocess
import sys
import types

import pytest
import torch
from safetensors.torch import load_file

import comfyui_tacit
from comfyui_tacit import Autoencoder, Decoder, InputError, UnknownVAEError, errors, load_vae
from comfyui_tacit.benchmarks.seeded.weights import seeded_weights
from comfyui_tacit.demo.files import VAE_FILE
from comfyui_tacit.vae.families import ltx, wan22
from comfyui_tacit.vae.families.ltx_config import parse_config

from support.models import NARROW_HUNYUAN_15, latent_for, latent_of, save_latent
from support.sandbox import ROOT

LTX_CONFIG = {
    "decoder_blocks": [["res_x", 1], ["compress_all", {"residual": True, "multiplier": 2}], ["res_x", 2]],
    "norm_layer": "pixel_norm",
    "patch_size": 2,
    "spatial_padding_mode": "zeros",
}
LTX_METADATA = {"config": json.dumps({"vae": LTX_CONFIG})}
LTX = ltx.describe(parse_config(LTX_CONFIG), width=8)


def test_a_state_dict_decodes_as_its_file_does_and_is_copied(vae_file):
    latent, state = latent_of(2, 2, 3), {key: torch.nn.Parameter(x) for key, x in load_file(vae_file).items()}
    vae = load_vae({"state_dict": {f"vae.{key}": weight for key, weight in state.items()}, "epoch": 3}, "cpu")
    for weight in state.values():
        weight.data.zero_()
    frames = vae.decode(latent)
    assert torch.equal(frames, load_vae(vae_file, "cpu").decode(latent))
    assert not frames.requires_grad


@pytest.mark.gpu
def test_a_state_dict_may_be_on_the_card(weights):
    latent, on_the_card = latent_of(2, 2, 3), {key: weight.cuda() for key, weight in weights.items()}
    assert torch.equal(load_vae(on_the_card).decode(latent), load_vae(weights).decode(latent))


def test_an_ltx_state_dict_needs_its_metadata():
    weights = seeded_weights(LTX.weight_shapes)
    assert load_vae(weights, "cpu", metadata=LTX_METADATA).description.weight_shapes == LTX.weight_shapes
    with pytest.raises(UnknownVAEError, match="pass that file's metadata"):
        load_vae(weights, "cpu")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda _: torch.nn.Linear(1, 1), r"not from a Linear\. Pass its state_dict\(\)"),
        (lambda _: types.SimpleNamespace(get_sd=dict), r"Pass its get_sd\(\)"),
        (lambda weights: {key: x.float().numpy() for key, x in weights.items()}, "Give the whole VAE's torch tensors"),
        (lambda _: None, "not from a NoneType"),
        (lambda _: {}, "The state dict holds no VAE decoder"),
        (lambda weights: dict(list(weights.items())[1:]), "is missing"),
        (lambda weights: {key: x.to("meta") for key, x in weights.items()}, "meta device"),
        (lambda weights: {key: x.to(torch.int8) for key, x in weights.items()}, "The state dict is quantised"),
        (lambda weights: {key: x.to_sparse() for key, x in weights.items()}, "sparse"),
    ],
)
def test_a_wrong_source_is_explained(weights, spoil, words):
    with pytest.raises(InputError, match=words):
        load_vae(spoil(weights), "cpu")


def test_the_class_points_to_load_vae(weights):
    with pytest.raises(InputError, match="Use load_vae"):
        Autoencoder(weights)


def test_a_compiled_decoders_names_are_read(weights):
    compiled = {key.replace("decoder.", "decoder._orig_mod."): x for key, x in weights.items()}
    latent = latent_of(1, 2, 2)
    assert torch.equal(load_vae(compiled, "cpu").decode(latent), load_vae(weights, "cpu").decode(latent))


def test_a_streams_progress_counts_a_chunk_before_it_is_yielded(weights):
    seen, received = [], 0
    for chunk in load_vae(weights, "cpu").stream(latent_of(12, 2, 2), progress=lambda done, _: seen.append(done)):
        received += chunk.shape[1]
        assert seen[-1] == received
    assert received == 45


@pytest.mark.parametrize("metadata", [LTX_METADATA["config"], {"config": LTX_CONFIG}], ids=["text", "parsed"])
def test_metadata_of_another_shape_is_explained(weights, metadata):
    with pytest.raises(InputError, match="metadata must map names to text"):
        load_vae(weights, "cpu", metadata=metadata)


@pytest.mark.parametrize("run", [Autoencoder.decode, lambda *args, **kwargs: list(Autoencoder.stream(*args, **kwargs))])
def test_progress_counts_every_frame_and_raising_in_it_cancels(weights, engine_calls, run):
    vae, latent, seen = load_vae(weights, "cpu"), latent_of(12, 2, 2, batch=2), []
    expected = run(vae, latent, progress=lambda done, total: seen.append((done, total)))
    assert seen == sorted(seen)
    assert seen[0][0] < 45
    assert seen[-1] == (90, 90)

    def cancel_half_way(done, total):
        if 2 * done >= total:
            raise torch.cuda.OutOfMemoryError  # The one error that a decode would otherwise retry.

    whole_decode = len(engine_calls)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        run(vae, latent, progress=cancel_half_way)
    assert len(engine_calls) == 1.5 * whole_decode
    torch.testing.assert_close(run(vae, latent), expected, rtol=0, atol=0)
    with pytest.raises(InputError, match="progress must be a function"):
        run(vae, latent, progress=True)


@pytest.mark.parametrize("family", [LTX, NARROW_HUNYUAN_15, wan22.describe(4)], ids=lambda family: family.family)
def test_a_pickle_decodes_alike_and_holds_no_packed_weights(family):
    vae = load_vae(seeded_weights(family.weight_shapes), "cpu", torch.float16, metadata=LTX_METADATA)
    latent, size = latent_for(vae, 2, 1, 2), len(pickle.dumps(vae))
    frames = vae.decode(latent)
    assert len(pickle.dumps(vae)) < 1.01 * size
    twin = pickle.loads(pickle.dumps(vae))
    assert twin.dtype == torch.float16
    assert torch.equal(twin.decode(latent), frames)


def test_a_pickle_leaves_the_choice_of_device_to_whoever_loads_it(weights, monkeypatch):
    pickled = pickle.dumps(load_vae(weights))
    monkeypatch.setattr("comfyui_tacit.vae.autoencoder.choose_device", lambda named: torch.device(named or "meta"))
    assert pickle.loads(pickled).device.type == "meta"


def test_decoder_is_the_same_class_and_the_errors_are_exported():
    assert Decoder is Autoencoder
    raised = {name for name, kind in vars(errors).items() if isinstance(kind, type)} - {"UnsuitedRouteError"}
    assert raised <= set(comfyui_tacit.__all__)


def test_the_manuals_program_runs(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "decoding.md").read_text(encoding="utf-8"), re.S)
    [program] = [block for block in blocks if "tqdm" in block]
    assert len([line for line in program.splitlines() if line]) <= 10
    (tmp_path / "comfyui_tacit").symlink_to(ROOT)
    (tmp_path / "wan_2.1_vae.safetensors").symlink_to(VAE_FILE)
    save_latent(latent_of(12, 2, 2), tmp_path / "clip.latent")
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "torch.Size([1, 45, 16, 16, 3])\n", done.stderr
    assert "/45" in done.stderr
