"""VAE files that have their full length, and zeros where a download never got to."""

import random

import pytest
import torch
from safetensors.torch import load

from comfyui_tacit import InputError, load_vae
from comfyui_tacit.benchmarks.harness.rivals import comfyui_vae
from comfyui_tacit.demo.files import VAE_FILE
from comfyui_tacit.nodes import TacitVAEDecode, TacitVAEEncode

from support.models import CPU, latent_of, whole_wan21

KEY = "decoder.middle.0.residual.2.weight"


def with_gap(start, stop):
    content = bytearray(VAE_FILE.read_bytes())
    content[start:stop] = bytes(len(content[start:stop]))
    return bytes(content)


def test_a_file_whose_second_half_is_zeros_is_refused(tmp_path):
    (path := tmp_path / "vae.safetensors").write_bytes(with_gap(VAE_FILE.stat().st_size // 2, None))
    with pytest.raises(InputError, match=r"vae\.safetensors has a stretch of zeros in .*unfinished download"):
        load_vae(path, "cpu")


@pytest.mark.parametrize("seed", range(12))
def test_a_gap_of_16_kib_is_found_wherever_it_is(seed):
    header = 8 + int.from_bytes(VAE_FILE.read_bytes()[:8], "little")
    start = random.Random(seed).randrange(header, VAE_FILE.stat().st_size - 2**14)
    with pytest.raises(InputError, match="unfinished download"):
        load_vae(load(with_gap(start, start + 2**14)), "cpu").encode(torch.rand(1, 1, 8, 8, 3))


@pytest.mark.parametrize(
    "part", [slice(2, 5), (slice(None), slice(8, None)), (slice(None), slice(None), slice(2))], ids=str
)
def test_zero_biases_pruned_channels_and_unused_taps_are_sound(weights, part):
    sound = {key: weight * ("bias" not in key and "proj" not in key) + 0 for key, weight in weights.items()}
    sound[KEY][part] = 0
    assert load_vae(sound, "cpu").decode(latent_of(1, 1, 1)).isfinite().all()


@pytest.mark.parametrize("half", ["decoder", "encoder"])
@torch.inference_mode()
def test_the_nodes_refuse_such_a_vae_too(comfyui, half):
    weights = whole_wan21()
    weights[KEY.replace("decoder", half)].view(-1)[1000:4000] = 0
    vae = comfyui_vae(weights, CPU, torch.float32)
    calls = {
        "decoder": lambda: TacitVAEDecode().decode({"samples": latent_of(1, 1, 1)}, vae),
        "encoder": lambda: TacitVAEEncode().encode(torch.rand(1, 8, 8, 3), vae),
    }
    with pytest.raises(InputError, match=f"zeros in {half}.*unfinished download"):
        calls[half]()
