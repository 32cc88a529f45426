"""Lets ComfyUI's own loaders find the demo's two files, once the browser opens a graph that names them."""

import shutil
from pathlib import Path

from ..atomic import replacing
from ..log import warn
from . import host

_LATENT = Path(__file__).absolute().parents[1] / "workflows" / "demo.latent"


def _provide() -> None:
    # Not at start-up: the demo's VAE would then be in every user's list, and often its default.
    host.add_vae_folder(_LATENT.parent)
    # Load Latent reads from no other folder.
    if not (target := host.input_folder() / _LATENT.name).exists():
        try:
            with replacing(target, expendable=True) as partial:
                shutil.copyfile(_LATENT, partial)
        except OSError as error:
            warn(f"Could not copy {_LATENT} to {target.parent}: {error}")


def offer_demo_files() -> None:
    """`nodes/web/demo_files.js` asks for them."""
    host.on_post("/tacit/demo_files", _provide)
