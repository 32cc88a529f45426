"""The ComfyUI nodes."""

from .accelerate_vae import TacitAccelerateVAE
from .conv3d import TacitConv3d
from .decode_to_video import TacitDecodeToVideo
from .doctor import TacitDoctor
from .load_tensor import TacitLoadTensor
from .random_tensor import TacitRandomTensor
from .vae_decode import TacitVAEDecode

NODE_CLASS_MAPPINGS = {
    "TacitVAEDecode": TacitVAEDecode,
    "TacitAccelerateVAE": TacitAccelerateVAE,
    "TacitDecodeToVideo": TacitDecodeToVideo,
    "TacitConv3d": TacitConv3d,
    "TacitRandomTensor": TacitRandomTensor,
    "TacitLoadTensor": TacitLoadTensor,
    "TacitDoctor": TacitDoctor,
}

NODE_DISPLAY_NAME_MAPPINGS = {
    "TacitVAEDecode": "VAE Decode (Implicit Conv3D)",
    "TacitAccelerateVAE": "Accelerate VAE (Implicit Conv3D)",
    "TacitDecodeToVideo": "VAE Decode to Video File",
    "TacitConv3d": "Conv3D (Implicit GEMM)",
    "TacitRandomTensor": "Random Tensor",
    "TacitLoadTensor": "Load Tensor",
    "TacitDoctor": "Tacit Doctor",
}
