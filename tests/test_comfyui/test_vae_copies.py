"""Accelerated and safe VAEs, after other nodes have cloned them or given them another patcher."""

import itertools

import pytest
import torch

from comfyui_tacit.comfyui.safe_clones import safe_vae
from comfyui_tacit.errors import BudgetError
from comfyui_tacit.kernels.safe_gemm.guard import Guard
from comfyui_tacit.nodes import TacitAccelerateVAE, TacitVAEDecode, TacitVAEEncode

from support.checks import assert_same_pixels, tacit_warnings
from support.models import latent_of

LATENT = latent_of(1, 2, 3)
PIXELS = torch.rand(1, 16, 24, 3, generator=torch.Generator().manual_seed(0))
NODES = {
    "accelerate": lambda vae: TacitAccelerateVAE().accelerate(vae, decoder_seed=7)[0],
    "safe": lambda vae: safe_vae(vae, "auto"),
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def newer_vae(host_vae):
    """Its `clone` makes a plain VAE of a fixed list of attributes."""
    fields = list(vars(host_vae))

    class Newer(type(host_vae)):
        def clone(self):
            twin = object.__new__(Newer)
            vars(twin).update({name: getattr(self, name) for name in fields}, patcher=self.patcher.clone())
            return twin

    host_vae.__class__ = Newer
    return host_vae


def on_another_device(vae):
    """What Select VAE Device does in newer hosts."""
    twin = vae.clone()
    twin.first_stage_model = twin.patcher.model
    return twin


def by_the_pinned_hosts_node(vae):
    from comfy_extras.nodes_multigpu import SelectVAEDeviceNode

    return SelectVAEDeviceNode.execute(vae, "default")[0]


@pytest.mark.parametrize("copied", [lambda vae: vae.clone(), on_another_device, by_the_pinned_hosts_node])
@pytest.mark.parametrize("nodes", [["accelerate"], ["safe"], *itertools.permutations(NODES)], ids="+".join)
def test_a_copy_is_still_accelerated_and_safe(newer_vae, job_seeds, monkeypatch, caplog, nodes, copied):
    vae, guarded, run = newer_vae, [], Guard.run
    monkeypatch.setattr(Guard, "run", lambda *args, **kwargs: guarded.append(1) or run(*args, **kwargs))
    for name in nodes:
        vae = NODES[name](vae)
    twin = copied(copied(vae))
    assert type(twin) is type(vae)
    assert twin.patcher is not vae.patcher
    twin.encode(PIXELS)
    assert_same_pixels(twin.decode(LATENT), newer_vae.decode(LATENT))
    assert job_seeds == [7, 7] * ("accelerate" in nodes)
    assert hasattr(twin, "tacit_guard") == ("safe" in nodes)
    assert bool(guarded) == (nodes[-1] == "safe")
    assert not tacit_warnings(caplog)


@pytest.mark.parametrize("node", NODES)
def test_an_older_hosts_vae_gets_no_clone(host_vae, node):
    assert hasattr(NODES[node](host_vae), "clone") == hasattr(host_vae, "clone")


def test_a_patcher_that_is_swapped_in_and_out_is_followed(host_vae, engine_calls):
    accelerated, pixels = NODES["accelerate"](host_vae), PIXELS.movedim(-1, 0)[None]
    network, plain, patched = accelerated.first_stage_model, host_vae.patcher, host_vae.patcher.clone()
    patched.add_patches({"encoder.conv1.bias": (torch.ones(8),)})
    results = []
    for patcher in (plain, patched, plain):
        accelerated.patcher = host_vae.patcher = patcher
        results.append(expected := host_vae.encode(PIXELS))
        engine_calls.clear()
        assert_same_pixels(accelerated.encode(PIXELS), expected)
        assert_same_pixels(network.encode(2 * pixels - 1), expected)
        assert engine_calls
    assert (results[0] - results[1]).abs().max() > 0.01


def test_storing_back_what_was_read_changes_nothing(host_vae):
    accelerated = NODES["accelerate"](host_vae)
    accelerated.first_stage_model = accelerated.first_stage_model.eval()
    accelerated.memory_used_decode = accelerated.memory_used_decode
    assert vars(accelerated.without_tacit()).items() >= vars(host_vae).items()


def test_a_node_that_sets_the_compute_dtype_keeps_the_engine(host_vae, engine_calls):
    host_vae.patcher.set_model_compute_dtype(torch.float32)
    NODES["accelerate"](host_vae).decode(LATENT)
    assert engine_calls


@pytest.mark.parametrize(
    ("run", "widget"),
    [
        (lambda vae: TacitVAEDecode().decode({"samples": LATENT}, vae, vram_budget=0.0001), "vram_budget"),
        (lambda vae: TacitVAEEncode().encode(PIXELS, vae, vram_budget=0.0001), "vram_budget"),
        (lambda vae: TacitAccelerateVAE().accelerate(vae, vram_budget=0.0001), "vram_budget"),
        (
            lambda vae: TacitVAEDecode().decode(
                {"samples": latent_of(1, 90, 160)}, *TacitAccelerateVAE().accelerate(vae, vram_budget=0.004)
            ),
            "Accelerate VAE's vram_budget",
        ),
    ],
)
def test_a_small_budget_is_refused_in_the_widgets_terms(host_vae, run, widget):
    with pytest.raises(BudgetError, match=rf"^{widget} is 0\.00\d+ GiB, but .* at least 0\.\d+ GiB, .* set it to 0"):
        run(host_vae)
