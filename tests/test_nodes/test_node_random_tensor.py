"""TacitRandomTensor."""

import pytest
import torch

from comfyui_tacit import NODE_CLASS_MAPPINGS
from comfyui_tacit.errors import InputError

from support.node_calls import outputs_of, widget_defaults

Node = NODE_CLASS_MAPPINGS["TacitRandomTensor"]


def tensor_of(shape="40x50", **inputs):
    return outputs_of(Node, shape=shape, **inputs)[0]


def test_saved_workflows_rely_on_these_names_and_their_order():
    inputs = Node.INPUT_TYPES()
    assert (list(inputs["required"]), list(inputs["optional"])) == (["shape"], ["seed", "dtype", "scale"])
    assert Node.RETURN_TYPES == ("TENSOR", "STRING")


def test_the_widgets_defaults_are_what_a_prompt_without_them_gets():
    tensor, report = outputs_of(Node, **widget_defaults(Node))
    assert torch.equal(tensor, tensor_of("1x16x8x32x32"))
    assert report == "1x16x8x32x32 fp16, seed 0, standard deviation 1"


def test_the_seed_alone_decides_the_numbers_and_torchs_own_generator_is_left_alone():
    state = torch.get_rng_state()
    assert torch.equal(tensor_of(seed=2**64 - 1), tensor_of(seed=2**64 - 1))
    assert not torch.equal(tensor_of(seed=1), tensor_of(seed=2))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_each_dtype_rounds_the_same_numbers(name, dtype):
    torch.testing.assert_close(tensor_of(dtype=name), tensor_of(dtype="fp32").to(dtype), rtol=0, atol=0)


def test_scale_is_the_standard_deviation():
    assert tensor_of(dtype="fp32", scale=0.02).std() == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"shape": "1,16,wide"}, "whole numbers"),
        ({"shape": "99999x99999x99999"}, "free RAM"),
        ({"shape": "9" * 400}, "free RAM"),
        ({"dtype": "int4"}, "bf16, fp16, fp32"),
    ],
)
def test_bad_input(inputs, words):
    with pytest.raises(InputError, match=words):
        tensor_of(**inputs)
