"""The ComfyUI nodes."""

from typing import Any

from ..comfyui.demo_files import offer_demo_files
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

_CUBLAS_ALIASES = ["zluda", "cublas", "CUBLAS_STATUS_NOT_SUPPORTED", "hipblas", "rocm", "amd", "matmul error"]
_VAE_ALIASES = ["fast vae", "tiled", "seamless", "low vram", "out of memory", "wan", "ltx", "hunyuan", "qwen"]
_SEARCH_ALIASES: dict[Any, list[str]] = {
    TacitVAEDecode: [*_VAE_ALIASES, "fast decode", "latent to image"],
    TacitVAEEncode: [*_VAE_ALIASES, "fast encode", "image to latent"],
    TacitAccelerateVAE: [*_VAE_ALIASES, "speed up vae", "patch vae"],
    TacitDecodeToVideo: [*_VAE_ALIASES, "save video", "latent to video", "mp4", "webm", "long video"],
    TacitSafeGEMMModel: _CUBLAS_ALIASES,
    TacitSafeGEMMCLIP: _CUBLAS_ALIASES,
    TacitSafeGEMMVAE: _CUBLAS_ALIASES,
    TacitConv3d: ["convolution", "3d conv", "benchmark"],
    TacitMatmul: ["matrix multiply", "linear", "benchmark"],
    TacitRandomTensor: ["randn", "noise tensor"],
    TacitLoadTensor: ["safetensors", "open tensor"],
    TacitDoctor: ["diagnose", "troubleshoot", "check gpu", "cuda", "cupy", "zluda"],
}
for _node, _aliases in _SEARCH_ALIASES.items():
    _node.SEARCH_ALIASES = ["tacit", *_aliases]

offer_demo_files()
