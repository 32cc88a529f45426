"""The table of cards, the rule for others, and TACIT_CARD."""

from types import SimpleNamespace

import pytest
import torch

from comfyui_tacit import InputError
from comfyui_tacit.kernels.routes import KERNEL_ROUTES
from comfyui_tacit.kernels.runtime.card import Card, card_of, standing_in_for
from comfyui_tacit.kernels.runtime.card_table import CARDS

from support.emulator import RTX_4090
from support.routes import BF16, FP16, GPU, as_card

H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 132)


def test_a_listed_card_gets_its_own_entry():
    assert all(Card(f"NVIDIA {card.name}", card.capability, card.multiprocessors).speeds == card for card in CARDS)
    assert (RTX_4090.speeds.fp32_sum_tflops, H100.speeds.fp32_sum_tflops) == (165, 989)


@pytest.mark.parametrize(
    ("card", "like", "fp32_sum_tflops"),
    [
        (Card("NVIDIA GeForce RTX 3060 Laptop GPU", (8, 6), 30), "GeForce RTX 3060", 27),
        (Card("NVIDIA GeForce RTX 6090", (13, 0), 340), "GeForce RTX 5090", 419),
        (Card("NVIDIA RTX A2000", (8, 6), 26), "RTX A4000", 42),
        (Card("NVIDIA H100 PCIe", (9, 0), 114), "H100", 854),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_an_unlisted_card_is_scaled_from_the_most_similar(card, like, fp32_sum_tflops):
    assert (card.speeds.name, round(card.speeds.fp32_sum_tflops)) == (like, fp32_sum_tflops)


def test_the_planners_weights_follow_the_card():
    on_h100, on_3060 = (KERNEL_ROUTES["sm80"](card, GPU, BF16) for card in (H100, standing_in_for("RTX 3060", H100)))
    assert (on_h100.relative_speed, round(on_3060.relative_speed, 2)) == (1, 0.05)


@pytest.mark.parametrize("typed", ["RTX 4090", "rtx4090 ", '"NVIDIA GeForce RTX 4090"', "RTX_4090"])
def test_the_variable_chooses_as_for_that_card_and_compiles_for_the_real_one(monkeypatch, typed):
    properties = SimpleNamespace(name=H100.name, major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    with as_card(typed):
        card = card_of(GPU)
    assert (card.speeds, card.shared_bytes, card.sums_faster_in_fp16) == (RTX_4090.speeds, 100 * 1024, True)
    assert KERNEL_ROUTES["sm80"](card, GPU, FP16).target.architecture == "sm_90"


@pytest.mark.parametrize(
    ("name", "real", "words"),
    [
        ("RTX 4095", H100, "names no card that Tacit knows.*RTX 4090"),
        ("A100", RTX_4090, "cannot run the kernels"),
        ("H100", Card("NVIDIA B200", (10, 0), 148), "cannot run the kernels"),
        ("RTX 3060", Card("NVIDIA GeForce RTX 2060", (7, 5), 30), "cannot run the kernels"),
        ("RTX 2060", Card("NVIDIA GeForce GTX 1660", (7, 5), 22), "cannot run the kernels"),
    ],
)
def test_a_card_that_is_unknown_or_beyond_the_real_one_is_refused(name, real, words):
    with pytest.raises(InputError, match=words):
        standing_in_for(name, real)
