"""What Windows' shells hand over as it was typed."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from comfyui_tacit.cli import main, vae_commands
from comfyui_tacit.comfyui.safe_prompts import protect_if_asked
from comfyui_tacit.comfyui.switch.install import _is_on_by_environment
from comfyui_tacit.demo.files import VAE_FILE
from comfyui_tacit.errors import UnsuitedRouteError
from comfyui_tacit.kernels.runtime.compiler import cache_folder
from comfyui_tacit.kernels.runtime.trust import trusted

from support.batches import write_latents


def test_wildcards_are_expanded(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(vae_commands, "_IS_WINDOWS", True, raising=False)
    monkeypatch.chdir(tmp_path)
    write_latents(Path("take [1]"), 2)
    options = "--vae", str(VAE_FILE), "--device", "cpu"
    assert main(["decode", "take [1]/*.latent", "-o", "frames", *options]) == 0
    assert main(["encode", "frames/?_*.png", "-o", "again", *options]) == 0
    assert sorted(os.listdir("again")) == ["0_00000.latent", "1_00000.latent"]
    assert main(["encode", "*.mp4", "-o", "again", *options]) == 2
    assert "No file fits *.mp4" in capsys.readouterr().err


def test_a_switch_may_be_quoted(monkeypatch):
    executor = type("PromptExecutor", (), {"execute": print})
    monkeypatch.setitem(sys.modules, "execution", SimpleNamespace(PromptExecutor=executor))
    for name in ("TACIT_ACCELERATE", "TACIT_SAFE_GEMM"):
        monkeypatch.setenv(name, '"1" ')
    protect_if_asked()
    assert executor.execute is not print
    assert _is_on_by_environment()


@pytest.mark.parametrize("typed", ['"~/my cache"', "~/my cache ", "~/my cache\r"])
def test_so_may_the_caches_folder(monkeypatch, typed):
    monkeypatch.setenv("TACIT_CACHE_DIR", typed)
    assert cache_folder() == Path.home() / "my cache"


@pytest.mark.parametrize("typed", ['"sm90,sm80"', "sm90;sm80"])
def test_and_the_routes_to_skip(monkeypatch, typed):
    monkeypatch.setenv("TACIT_SKIP_ROUTES", typed)
    with pytest.raises(UnsuitedRouteError, match="lists it"):
        trusted(SimpleNamespace(name="sm80"), None, None, None)
