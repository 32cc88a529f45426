"""TacitLoadTensor, on ComfyUI's real input folder setting."""

import math

import pytest
import torch
from safetensors.torch import save_file

from comfyui_tacit import NODE_CLASS_MAPPINGS
from comfyui_tacit.errors import InputError

from support.node_calls import outputs_of, widget_defaults

Node = NODE_CLASS_MAPPINGS["TacitLoadTensor"]
TENSOR = torch.arange(6.0).reshape(2, 3).bfloat16()


@pytest.fixture(autouse=True)
def folder(comfyui, monkeypatch, tmp_path):
    """The input folder, reached through a link as on many cloud machines, with a file just outside it."""
    (tmp_path / "volume" / "my é").mkdir(parents=True)
    (tmp_path / "input").symlink_to(tmp_path / "volume")
    (tmp_path / "input2").mkdir()
    monkeypatch.setattr("folder_paths.input_directory", str(tmp_path / "input"))
    save_file({"x": TENSOR}, tmp_path / "input" / "one.safetensors")
    save_file({"x": TENSOR}, tmp_path / "input2" / "private.safetensors")
    return tmp_path / "input"


def test_saved_workflows_rely_on_these_names_and_their_order():
    inputs = Node.INPUT_TYPES()
    assert (list(inputs["required"]), list(inputs["optional"])) == (["file"], ["key"])
    assert Node.RETURN_TYPES == ("TENSOR", "STRING")


def test_a_lone_tensor_needs_no_key():
    tensor, report = outputs_of(Node, file="one.safetensors", **widget_defaults(Node))
    torch.testing.assert_close(tensor, TENSOR, rtol=0, atol=0)
    assert report == "2x3 bf16, x in one.safetensors"


def test_the_list_holds_only_what_can_be_loaded(folder):
    save_file({"steps": torch.tensor(7)}, folder / "my é" / "Two.SFT")
    (folder / "picture.png").touch()
    (folder / "folder.safetensors").mkdir()
    (folder / "link.safetensors").symlink_to(folder.parent / "input2" / "private.safetensors")
    (folder / "loop.safetensors").symlink_to(folder / "loop.safetensors")
    files, _ = Node.INPUT_TYPES()["required"]["file"]
    assert files == ["my é/Two.SFT", "one.safetensors"]
    assert outputs_of(Node, file=files[0])[1] == "scalar int64, steps in my é/Two.SFT"


def test_a_key_picks_among_several_and_a_wrong_one_gets_the_likely_names(folder):
    save_file({f"layer{i:02}.weight": TENSOR + i for i in range(20)}, folder / "model.safetensors")
    assert torch.equal(outputs_of(Node, file="model.safetensors", key=" layer03.weight\n")[0], TENSOR + 3)
    with pytest.raises(InputError, match=r"holds 20 tensors.*layer00.weight, .* and 12 more"):
        outputs_of(Node, file="model.safetensors")
    with pytest.raises(InputError, match=r"no tensor 'Layer17'\. Set key to one of: layer17.weight\.$"):
        outputs_of(Node, file="model.safetensors", key="Layer17")
    with pytest.raises(InputError, match="no tensor 'y'"):
        outputs_of(Node, file="one.safetensors", key="y")


@pytest.mark.parametrize(
    "file", ["../input2/private.safetensors", "{outside}/private.safetensors", "link/private.safetensors", "a\0b"]
)
def test_paths_that_leave_the_input_folder_are_refused(folder, file):
    (folder / "link").symlink_to(folder.parent / "input2")
    file = file.format(outside=folder.parent / "input2")
    with pytest.raises(InputError, match="not inside ComfyUI's input folder"):
        outputs_of(Node, file=file)
    assert math.isnan(Node.IS_CHANGED(file=file))


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: None, "Cannot read"),
        (lambda path: save_file({}, path), "holds no tensors"),
        (lambda path: path.write_bytes(path.with_stem("one").read_bytes()[:-2]), "cut off"),
        (lambda path: torch.save({"x": TENSOR}, path), "is a torch file"),
    ],
)
def test_a_bad_file_is_named_for_what_it_is(folder, write, words):
    write(folder / "bad.safetensors")
    with pytest.raises(InputError, match=words):
        outputs_of(Node, file="bad.safetensors")


def test_the_host_reloads_when_the_file_is_replaced_and_only_then(folder):
    before = Node.IS_CHANGED(file="one.safetensors", key="")
    [tensor, _] = outputs_of(Node, file="one.safetensors")
    assert Node.IS_CHANGED(file="one.safetensors", key="") == before
    save_file({"x": -TENSOR}, folder / "new")
    (folder / "new").replace(folder / "one.safetensors")
    assert Node.IS_CHANGED(file="one.safetensors", key="") != before
    assert torch.equal(outputs_of(Node, file="one.safetensors")[0], -tensor)


def test_a_file_name_from_another_node_is_never_served_from_the_cache():
    assert [Node.IS_CHANGED(key="")] != [Node.IS_CHANGED(key="")]
