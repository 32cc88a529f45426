"""The ComfyUI nodes."""

from .accelerate_vae import TacitAccelerateVAE
from .doctor import TacitDoctor
from .vae_decode import TacitVAEDecode

NODE_CLASS_MAPPINGS = {
    "TacitVAEDecode": TacitVAEDecode,
    "TacitAccelerateVAE": TacitAccelerateVAE,
    "TacitDoctor": TacitDoctor,
}

NODE_DISPLAY_NAME_MAPPINGS = {
    "TacitVAEDecode": "VAE Decode (Implicit Conv3D)",
    "TacitAccelerateVAE": "Accelerate VAE (Implicit Conv3D)",
    "TacitDoctor": "Tacit Doctor",
}
