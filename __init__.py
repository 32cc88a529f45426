"""Fast implicit conv3d VAE decoding, as a ComfyUI node pack and as a library."""

from .errors import TacitError
from .nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
from .nodes.warm_up import start_warm_up as _start_warm_up
from .vae.decoder import Decoder, load_vae

WEB_DIRECTORY = "nodes/web"

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY", "Decoder", "TacitError", "load_vae"]

_start_warm_up()
