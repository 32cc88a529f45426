"""What the video node asks of ComfyUI: the tags for its file, the VAE's frame rate, and a VIDEO of that file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import UnknownVAEError
from . import host
from .decoding import as_stock
from .host_vae import autoencoder_of
from .stand_in import replaceable

# Of VAEs that the engine does not run, by the module of their network.
_FRAME_RATES = {"comfy.ldm.wan.vae": 16, "comfy.ldm.genmo.vae.model": 30}
_USUAL_FRAME_RATE = 24


@replaceable
def saves_metadata() -> bool:
    from comfy.cli_args import args

    return not args.disable_metadata


def graph_tags(prompt: Any, extra_pnginfo: Mapping[str, Any] | None) -> dict[str, str]:
    """The tags from which the canvas restores a graph."""
    values = {**(extra_pnginfo or {}), **({} if prompt is None else {"prompt": prompt})}
    return {name: json.dumps(value) for name, value in values.items()} if values and saves_metadata() else {}


def frame_rate_of(vae: host.VAE) -> int:
    stock = as_stock(vae)
    try:
        return autoencoder_of(stock).description.frame_rate
    except UnknownVAEError:
        return _FRAME_RATES.get(type(getattr(stock, "first_stage_model", None)).__module__, _USUAL_FRAME_RATE)


@replaceable
def video_from_file(path: Path) -> Any:
    """What Load Video would give for it."""
    from comfy_api.input_impl import VideoFromFile

    return VideoFromFile(str(path))
