"""Importing the pack where something is missing or old."""

import os
import subprocess
import sys

import pytest

import comfyui_tacit

from support.sandbox import ROOT, Sandbox

# As ComfyUI loads a pack.
LOAD_PACK = f"""
import importlib.util, sys
sys.modules["comfy"] = type(sys)("comfy")
spec = importlib.util.spec_from_file_location({str(ROOT).replace(".", "_x_")!r}, {str(ROOT / "__init__.py")!r})
pack = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(pack)
"""
WITHOUT_CUPY_OR_NEWER_TORCH = """
import sys, torch
sys.modules.update({"cupy": None, "torch.nn.attention": None})
"""
ATTEND = """
attention = importlib.import_module(".kernels.conv.attention", spec.name)
attention.attend(torch.ones(3, 4, 8), output := torch.zeros(4, 8))
assert output.allclose(torch.ones(4, 8))
print(*pack.NODE_CLASS_MAPPINGS)
"""


def test_every_public_name_resolves_and_no_other():
    assert all(getattr(comfyui_tacit, name) and name in dir(comfyui_tacit) for name in comfyui_tacit.__all__)
    assert not hasattr(comfyui_tacit, "comfy_entrypoint")


@pytest.mark.parametrize("setup", ["import torch", WITHOUT_CUPY_OR_NEWER_TORCH], ids=["as installed", "with less"])
def test_the_nodes_register_even_without_cupy_or_torchs_attention_module(tmp_path, setup):
    code = setup + LOAD_PACK + ATTEND
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.split() == list(comfyui_tacit.NODE_CLASS_MAPPINGS), result.stderr


@pytest.mark.parametrize("code", [LOAD_PACK, "from comfyui_tacit import load_vae"], ids=["ComfyUI", "library"])
@pytest.mark.parametrize("error", ["OSError", "AttributeError"])
def test_a_real_import_error_is_not_hidden(tmp_path, code, error):
    sandbox = Sandbox(tmp_path)
    sandbox.add_torch("12.8", code=f"raise {error}('the real cause')")
    sandbox.add("safetensors", "0.5.0", {"safetensors.py": ""})
    assert "the real cause" in sandbox.run("-c", code).stderr.splitlines()[-1]


def test_a_clone_runs_as_the_command_without_being_installed(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    command = [sys.executable, ROOT, "decode", "a.latent", "--vae", "absent.pth", "-o", "a.mp4"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("tacit: Cannot read absent.pth")
