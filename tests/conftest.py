import gc
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest
import torch
from hypothesis.internal.conjecture import providers

ROOT = Path(__file__).resolve().parents[1]
# `python -m pytest` puts it on sys.path, where `kernels` would hide the package that diffusers imports.
sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != ROOT]

# The checkout's folder may have any name, so the pack is loaded under the name that pip gives it.
_spec = importlib.util.spec_from_file_location("comfyui_tacit", ROOT / "__init__.py")
sys.modules["comfyui_tacit"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["comfyui_tacit"])

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
# Hypothesis also draws the literals of whatever modules are loaded, so examples would depend on the tests run before.
providers.is_local_module_file = lambda _: False


CAPABILITIES = {"sm90": ((9, 0), (9, 0)), "sm80": ((8, 0), (99, 0)), "sm75": ((7, 5), (99, 0))}
# xdist hands these out first, so that its workers end together on short files.
LONGEST_FILES = [
    "test_tiling", "test_kernels_compile", "test_budget", "test_server", "test_decode", "test_encode_plans",
    "test_winograd", "test_group_norm_families", "test_ltx_and_hunyuan15", "test_conv", "test_node_accelerate_vae",
    "test_node_vae_encode", "test_cupy_import", "test_row_pairs", "test_safe_gemm_server", "test_install",
    "test_encode", "test_diffusers", "test_batches", "test_node_decode_to_video", "test_registry",
]  # fmt: skip


def pytest_addoption(parser):
    parser.addoption("--every-kernel", action="store_true", help="compile every variant, and not a sample of them")


def pytest_configure(config):
    # Every full collection walks all of torch's and ComfyUI's objects, so they are made rare.
    gc.set_threshold(20_000)
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests.
    # A folder that lasts for this run, and that xdist's workers inherit.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="tacit-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["TACIT_TESTS_SHARED"] = folder.name


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        ranks = {name: rank for rank, name in enumerate(LONGEST_FILES)}
        items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
        for route in CAPABILITIES.keys() & marker.args:
            oldest, newest = CAPABILITIES[route]
            if not oldest <= torch.cuda.get_device_capability() <= newest:
                pytest.skip(f"needs a card that route {route} serves")
    if item.get_closest_marker("large") and torch.cuda.get_device_properties(0).total_memory < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")


@pytest.fixture
def way(request):
    """Parametrise it indirectly with support.routes.WAYS."""
    from support.routes import taking

    with taking(request.param) as taken:
        yield taken


@pytest.fixture(autouse=True)
def _forget_earlier_warnings():
    from comfyui_tacit.log import forget_warnings

    forget_warnings()


@pytest.fixture(autouse=True)
def _every_frame_is_planned(monkeypatch):
    from comfyui_tacit.vae.engine.pool import Pool

    monkeypatch.setattr(Pool, "_beyond_plan", lambda _, size: pytest.fail(f"too few slots of {size} bytes"))


@pytest.fixture(scope="session")
def weights():
    """A narrow Wan 2.1 decoder."""
    from comfyui_tacit.benchmarks.seeded.weights import seeded_wan21

    return seeded_wan21(width=8)


@pytest.fixture(scope="session")
def vae_file(weights, tmp_path_factory):
    from safetensors.torch import save_file

    path = tmp_path_factory.mktemp("vae") / "vae.safetensors"
    save_file(weights, path)
    return path


@pytest.fixture(scope="session")
def comfyui_dir():
    folder = Path(os.environ.get("COMFYUI_DIR") or ROOT / ".venv" / "ComfyUI")
    if not (folder / "main.py").is_file():
        pytest.fail(f"No ComfyUI in {folder}. Run `make test`, or set COMFYUI_DIR to a checkout.", pytrace=False)
    return folder


@pytest.fixture(scope="session")
def comfyui(comfyui_dir, tmp_path_factory):
    """Makes `comfy` importable. The latents that failing nodes save stay out of the checkout."""
    from comfyui_tacit.benchmarks.harness.rivals import import_comfyui

    import_comfyui(comfyui_dir)
    import folder_paths

    folder_paths.set_output_directory(str(tmp_path_factory.mktemp("output")))


@pytest.fixture
def host_vae(comfyui):
    """A real `comfy.sd.VAE` with an encoder, on the CPU in fp32."""
    from comfyui_tacit.benchmarks.harness.rivals import comfyui_vae

    from support.models import CPU, whole_wan21

    return comfyui_vae(whole_wan21(), CPU, torch.float32)


@pytest.fixture
def unknown_vae(comfyui):
    """A real `comfy.sd.VAE` of a family that the engine does not run: TAESD, for 4-channel latents."""
    from comfy.taesd.taesd import TAESD

    from comfyui_tacit.benchmarks.harness.rivals import comfyui_vae

    from support.models import CPU, seeded_like

    weights = seeded_like(TAESD()) | {"vae_scale": torch.tensor(1.0), "vae_shift": torch.tensor(0.0)}
    return comfyui_vae(weights, CPU, torch.float32)


@pytest.fixture
def engine_calls(monkeypatch):
    """Grows with each convolution that the engine runs on the CPU."""
    from comfyui_tacit.kernels.conv.torch_route import TorchMethod

    calls, convolve = [], TorchMethod.convolve
    monkeypatch.setattr(TorchMethod, "convolve", lambda *args: calls.append(args[0].layer) or convolve(*args))
    return calls


@pytest.fixture
def job_seeds(monkeypatch):
    from support.checks import given_to_jobs

    return given_to_jobs(monkeypatch, "seed")


@pytest.fixture
def job_algorithms(monkeypatch):
    from support.checks import given_to_jobs

    return given_to_jobs(monkeypatch, "algorithm")


@pytest.fixture(scope="session")
def demo_vae_copy(tmp_path_factory):
    """On the temporary folders' own drive, so that each can have a hard link to it."""
    from comfyui_tacit.demo.files import VAE_FILE

    return shutil.copy(VAE_FILE, tmp_path_factory.mktemp("demo"))


@pytest.fixture
def tacit_run(demo_vae_copy, tmp_path, capsys):
    """`tacit run`, for a folder that holds the demo's VAE and a scrap of its latent."""
    from support.models import demo_latent_crop, save_latent
    from support.workflows import Command

    folder = tmp_path / "vidéo 動画"
    folder.mkdir()
    save_latent(demo_latent_crop(2, 2, 3), folder / "demo.latent")
    os.link(demo_vae_copy, folder / "demo_vae.safetensors")
    return Command(folder, capsys)
