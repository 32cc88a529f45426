"""VAE and latent files as people have them, whole and broken."""

import io
import json
import os

import pytest
import torch
from safetensors.torch import save, save_file

from comfyui_tacit import load_vae
from comfyui_tacit.benchmarks.harness.rivals import diffusers_vae
from comfyui_tacit.errors import InputError
from comfyui_tacit.files.latent_file import load_latent

from support.models import latent_of, save_latent

LATENT = latent_of(2, 2, 3)


def prefixed(prefix, weights):
    return {prefix + key: weight for key, weight in weights.items()}


def as_type(dtype, weights):
    return {key: weight.to(dtype) for key, weight in weights.items()}


def pickled(stored, **options):
    file = io.BytesIO()
    torch.save(stored, file, **options)
    return file.getvalue()


OTHER_MODELS = {"model.diffusion_model.head.weight": torch.ones(2), "text_encoders.t5.decoder.x": torch.ones(2)}
SAME_VAE = {
    "fp32.safetensors": lambda w: save(as_type(torch.float32, w)),
    "fp16.safetensors": lambda w: save(as_type(torch.float16, w)),
    "diffusers.safetensors": lambda w: save(diffusers_vae(w).state_dict()),
    "checkpoint.safetensors": lambda w: save(prefixed("vae.", w) | OTHER_MODELS),
    "old checkpoint.safetensors": lambda w: save(prefixed("first_stage_model.", w) | OTHER_MODELS),
    "Wan2.1_VAE.pth": pickled,
    "legacy.pt": lambda w: pickled(w, _use_new_zipfile_serialization=False),
    "trainer.ckpt": lambda w: pickled({"state_dict": w, "epoch": 3}),
    "torch file misnamed.safetensors": pickled,
    "safetensors misnamed.pth": save,
    "模型 für Wan (1).sft": save,
}


@pytest.mark.parametrize("name", SAME_VAE)
def test_every_form_of_a_vae_decodes_alike(name, weights, vae_file, tmp_path):
    (tmp_path / name).write_bytes(SAME_VAE[name](weights))
    frames = load_vae(tmp_path / name, "cpu").decode(LATENT)
    # fp16 rounds the very smallest weights.
    tolerance = 1e-4 if name.startswith("fp16") else 0
    torch.testing.assert_close(frames, load_vae(str(vae_file), "cpu").decode(LATENT), rtol=0, atol=tolerance)


LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 253815318\n"
NOT_A_TENSOR_FILE = {
    "cut off in the data": (lambda w: save(w)[:-10], "cut off"),
    "cut off in the header": (lambda w: save(w)[:200], "cut off"),
    "cut off at once": (lambda w: save(w)[:5], "cut off"),
    "cut-off torch file": (lambda w: pickled(w)[:-500], "cut-off"),
    "trailing bytes": (lambda w: save(w) + b"extra", "damaged"),
    "empty": (lambda w: b"", "empty"),
    "preallocated": (lambda w: bytes(5000), "unfinished download"),
    "lfs": (lambda w: LFS_POINTER.encode(), "Git LFS pointer"),
    "lfs from PowerShell": (lambda w: LFS_POINTER.replace("\n", "\r\n").encode("utf-16"), "Git LFS pointer"),
    "html": (lambda w: b"\n<!DOCTYPE html><title>404</title>", "HTML page"),
    "gguf": (lambda w: b"GGUF\x03" + bytes(100), "GGUF"),
    "text": (lambda w: b"Entry not found", "Entry not found"),
    "objects": (lambda w: pickled({"layer": torch.nn.Linear(1, 1)}), "could run code"),
}


def error_from(load, path, content):
    path.write_bytes(content)
    with pytest.raises(InputError) as raised:
        load(path)
    message = str(raised.value)
    assert str(path) in message
    assert "\n" not in message
    return message.replace(str(path), "")


@pytest.mark.parametrize("load", [load_vae, load_latent])
@pytest.mark.parametrize("kind", NOT_A_TENSOR_FILE)
def test_a_broken_file_gets_one_line_that_says_what_it_is(load, kind, weights, tmp_path):
    content, words = NOT_A_TENSOR_FILE[kind]
    assert words in error_from(load, tmp_path / "file.safetensors", content(weights))


WRONG_WEIGHTS = {
    "lora": (lambda w: {"diffusion_model.blocks.0.q.lora_down.weight": torch.ones(2, 2)}, "is a LoRA"),
    "peft lora": (lambda w: {"transformer.blocks.0.to_q.lora_A.weight": torch.ones(2, 2)}, "is a LoRA"),
    "latent": (lambda w: {"latent_tensor": LATENT}, "is a latent"),
    "diffusion model": (lambda w: {"blocks.0.ffn.0.weight": torch.ones(2, 2)}, "no VAE decoder"),
    "other vae": (lambda w: {"decoder.conv_in.weight": torch.ones(8, 4, 3, 3)}, "not one of the VAEs"),
    "missing": (lambda w: {key: w[key] for key in w if key != "conv2.bias"}, "conv2.bias is missing"),
    "extra": (lambda w: w | {"decoder.refiner.weight": torch.ones(1)}, "extra weight decoder.refiner.weight"),
    "reshaped": (lambda w: w | {"conv2.bias": torch.ones(48)}, "(48,) instead of (16,)"),
    "fp8": (lambda w: as_type(torch.float8_e4m3fn, w), "quantised"),
}


@pytest.mark.parametrize("kind", WRONG_WEIGHTS)
def test_other_weights_in_place_of_a_vae(kind, weights, tmp_path):
    tensors, words = WRONG_WEIGHTS[kind]
    assert words in error_from(load_vae, tmp_path / "file.safetensors", save(tensors(weights)))


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent"):
        load_vae(tmp_path / "absent")
    with pytest.raises(InputError, match="is a folder"):
        load_vae(tmp_path)


def test_a_marked_latent_is_read_as_it_is(tmp_path):
    assert torch.equal(load_latent(save_latent(LATENT, tmp_path / "клип 1.latent")), LATENT)


def test_an_unmarked_latent_is_unscaled(tmp_path):
    save_file({"latent_tensor": LATENT * 0.18215}, tmp_path / "old.latent")
    torch.testing.assert_close(load_latent(tmp_path / "old.latent"), LATENT)


@pytest.mark.parametrize(
    "content",
    [save({"z": LATENT.half()}), pickled(LATENT.half()), pickled({"samples": LATENT.half()})],
    ids=["safetensors", "bare", "dict"],
)
def test_a_single_tensor_under_any_key(content, tmp_path):
    (tmp_path / "z").write_bytes(content)
    assert torch.equal(load_latent(tmp_path / "z"), LATENT.half().float())


def test_other_tensors_in_place_of_a_latent(weights, tmp_path):
    assert f"holds {len(weights)} tensors" in error_from(load_latent, tmp_path / "a", save(weights))
    assert "int64" in error_from(load_latent, tmp_path / "b", save({"ids": torch.arange(3)}))


def test_only_a_file_named_latent_gets_the_old_scale(tmp_path):
    torch.save({"latent_tensor": LATENT}, tmp_path / "a.pt")
    assert torch.equal(load_latent(tmp_path / "a.pt"), LATENT)


@pytest.mark.parametrize("load", [load_vae, load_latent])
def test_a_tensor_of_endless_axes_is_refused_from_the_header(load, tmp_path):
    header = json.dumps({"latent_tensor": {"dtype": "F32", "shape": [1] * 100_000, "data_offsets": [0, 4]}}).encode()
    message = error_from(load, tmp_path / "a.latent", len(header).to_bytes(8, "little") + header + bytes(4))
    assert message == " has a tensor of 100,000 axes, and the limit is 64. Check the file."


def test_an_ltx_configuration_of_more_layers_than_weights_is_refused_before_it_is_built(tmp_path, monkeypatch):
    monkeypatch.delattr("comfyui_tacit.vae.families.ltx.describe")
    weights = {
        "decoder.conv_out.conv.weight": torch.ones(48, 8, 3, 3, 3),
        "decoder.up_blocks.0.res_blocks.0.conv1.conv.weight": torch.ones(1),
    }
    config = json.dumps({"vae": {"norm_layer": "pixel_norm", "decoder_blocks": [["res_x", 1000]] * 100}})
    assert "100,000 layers" in error_from(load_vae, tmp_path / "a.safetensors", save(weights, {"config": config}))


@pytest.mark.parametrize("load", [load_vae, load_latent])
@pytest.mark.parametrize(
    ("part", "count", "limit"), [("[],", 500_001, "1,000,000 opening brackets"), (" ", 2**25, "32 MiB")]
)
def test_a_header_past_a_limit_is_refused_before_it_is_parsed(load, part, count, limit, tmp_path):
    content = save({"latent_tensor": LATENT}, {"config": f'{{"vae": [{part * count}0]}}'})
    assert f"more than the limit of {limit}" in error_from(load, tmp_path / "file.safetensors", content)


@pytest.mark.parametrize("load", [load_vae, load_latent])
def test_a_header_of_too_many_tensors_is_refused_before_it_is_parsed(load, tmp_path):
    header = json.dumps({n: {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} for n in range(20_001)}).encode()
    assert "limit of 20,000 tensors" in error_from(load, tmp_path / "a", len(header).to_bytes(8, "little") + header)


def test_the_graph_in_a_latent_does_not_count_as_tensors(tmp_path):
    save_file({"z": LATENT}, tmp_path / "a.latent", {"workflow": json.dumps(["name"] * 200_000)})
    assert torch.equal(load_latent(tmp_path / "a.latent"), LATENT)


def test_a_long_key_makes_no_long_message(tmp_path):
    assert len(error_from(load_latent, tmp_path / "a", save({"a" * 9999: LATENT, "b": torch.ones(1)}))) < 300


@pytest.mark.skipif(os.name == "nt", reason="Windows has no named pipes in folders")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(path := tmp_path / "a.latent")
    with path.open("r+b", buffering=0) as writer:  # So that a failure is no hang.
        writer.write(bytes(2048))
        with pytest.raises(InputError, match="is a pipe"):
            load_latent(path)
