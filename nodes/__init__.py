"""The ComfyUI nodes."""

from .accelerate_vae import TacitAccelerateVAE
from .conv3d import TacitConv3d
from .decode_to_video import TacitDecodeToVideo
from .doctor import TacitDoctor
from .load_tensor import TacitLoadTensor
from .matmul import TacitMatmul
from .random_tensor import TacitRandomTensor
from .safe_gemm import TacitSafeGEMMCLIP, TacitSafeGEMMModel, TacitSafeGEMMVAE
from .vae_decode import TacitVAEDecode
from .vae_encode import TacitVAEEncode

NODE_CLASS_MAPPINGS = {
    "TacitVAEDecode": TacitVAEDecode,
    "TacitVAEEncode": TacitVAEEncode,
    "TacitAccelerateVAE": TacitAccelerateVAE,
    "TacitDecodeToVideo": TacitDecodeToVideo,
    "TacitSafeGEMMModel": TacitSafeGEMMModel,
    "TacitSafeGEMMCLIP": TacitSafeGEMMCLIP,
    "TacitSafeGEMMVAE": TacitSafeGEMMVAE,
    "TacitConv3d": TacitConv3d,
    "TacitMatmul": TacitMatmul,
    "TacitRandomTensor": TacitRandomTensor,
    "TacitLoadTensor": TacitLoadTensor,
    "TacitDoctor": TacitDoctor,
}

NODE_DISPLAY_NAME_MAPPINGS = {
    "TacitVAEDecode": "VAE Decode (Implicit Conv3D)",
    "TacitVAEEncode": "VAE Encode (Implicit Conv3D)",
    "TacitAccelerateVAE": "Accelerate VAE (Implicit Conv3D)",
    "TacitDecodeToVideo": "VAE Decode to Video File",
    "TacitSafeGEMMModel": "Safe GEMM (Model)",
    "TacitSafeGEMMCLIP": "Safe GEMM (CLIP)",
    "TacitSafeGEMMVAE": "Safe GEMM (VAE)",
    "TacitConv3d": "Conv3D (Implicit GEMM)",
    "TacitMatmul": "Matmul (Safe GEMM)",
    "TacitRandomTensor": "Random Tensor",
    "TacitLoadTensor": "Load Tensor",
    "TacitDoctor": "Tacit Doctor",
}
