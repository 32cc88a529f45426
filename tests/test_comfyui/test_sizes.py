"""The shapes, strides and padding that users type."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfyui_tacit.comfyui.sizes import parse_padding, parse_per_axis, parse_shape
from comfyui_tacit.errors import InputError

CUBE, UNDILATED = (3, 3, 3), (1, 1, 1)


@pytest.mark.parametrize(
    "text",
    [
        "1,16,8",
        "1x16x8",
        "1 X 16 X 8",
        "1\u00d716\u00d78",
        "1*16*8",
        "1;16;8",
        "1 16 8",
        "1\t16\u00a08\r\n",
        " (1, 16, 8) ",
        "[1, 16, 8,]",
        "torch.Size([1, 16, 8])",
        '"1,16,8"',
        "\ufeff1,16,8",
        "\uff08\uff11\uff0c16\u30018\uff09",
        (1, 16, 8),
    ],
)
def test_spellings_of_a_shape(text):
    assert parse_shape(text) == (1, 16, 8)


@pytest.mark.parametrize(
    "text",
    [
        *("", "()", "1,,8", "1x", "0,4", "-1,4", "1.5", "1e3", "0x10", "3\u00b2", "2**3", "1,(2,3)", "(1,2", "1],[2"),
        *(
            "1,16,",
            "720x1,280",
            "720x1 280",
            "1,024",
            "[1][0]",
            "batch,4",
            "True",
            pytest.param("(" * 999, id="deep"),
            None,
        ),
    ],
)
def test_what_is_no_shape_is_refused_with_an_example(text):
    with pytest.raises(InputError, match="1,16,8,32,32"):
        parse_shape(text)


@pytest.mark.parametrize(
    ("text", "axes", "expected"), [("2", 3, (2, 2, 2)), (2, 2, (2, 2)), ("(1, 2, 2)", 3, (1, 2, 2)), ("1x2", 2, (1, 2))]
)
def test_a_stride(text, axes, expected):
    assert parse_per_axis("stride", text, axes) == expected


@pytest.mark.parametrize(("text", "axes"), [("2,2", 3), ("1,2,2", 2), ("0", 3), ("", 3), ("(1,2),1,1", 3), ("same", 3)])
def test_a_bad_stride_is_refused_by_name(text, axes):
    with pytest.raises(InputError, match=rf"stride .* {axes} of them \((time, )?height, width\)"):
        parse_per_axis("stride", text, axes)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" Same ", "same"),
        ("'valid'", "valid"),
        ("0", ((0, 0), (0, 0), (0, 0))),
        ("(0, 1, 2)", ((0, 0), (1, 1), (2, 2))),
        ("((2, 0), (1, 1), (0, 3))", ((2, 0), (1, 1), (0, 3))),
        ("[2,0] [1,1] [0,3]", ((2, 0), (1, 1), (0, 3))),
        ("(2,0),1,1", ((2, 0), (1, 1), (1, 1))),
    ],
)
def test_padding(text, expected):
    assert parse_padding(text, CUBE, UNDILATED) == expected


def test_causal_padding_follows_the_kernel_and_its_dilation():
    assert parse_padding("CAUSAL", (3, 4, 5), (2, 1, 3)) == ((4, 0), (1, 2), (6, 6))
    with pytest.raises(InputError, match="needs a time axis"):
        parse_padding("causal", (3, 3), (1, 1))


# Six flat numbers could be in F.pad's order, which starts from the width.
@pytest.mark.parametrize("text", ["", "full", "-1", "2,0", "1,1,1,1,2,0", "(1,1),(1,1)", "(1,1,1),1,1", "(),1,1,1"])
def test_bad_padding_is_refused_with_an_example(text):
    with pytest.raises(InputError, match=r"\(2,0\),\(1,1\),\(1,1\)"):
        parse_padding(text, CUBE, UNDILATED)


@given(st.text("012,x ()[]") | st.text())
def test_any_text_is_padding_or_an_input_error(text):
    with contextlib.suppress(InputError):
        pairs = parse_padding(text, CUBE, UNDILATED)
        assert [[type(side) for side in pair] for pair in pairs] == [[int, int]] * 3
