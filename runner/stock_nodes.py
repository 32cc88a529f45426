"""Stand-ins for the few ComfyUI nodes that surround ours, with the same ids, inputs and widget order."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ..atomic import replacing
from ..comfyui import host
from ..comfyui.decoding import decode
from ..comfyui.encoding import encode
from ..comfyui.reports import describe, with_report
from ..errors import InputError
from ..files.frame_files import as_pictures, check_channels, picture_shape
from ..files.latent_file import load_latent, save_latent
from ..files.tensor_file import Shape, TensorFile
from ..vae.autoencoder import Autoencoder, load_vae
from ..vae.latent import video_member
from ..vae.options import Options
from .stock_media_nodes import GetVideoComponents, LoadImage, LoadVideo
from .stock_node import StockNode

_WEBP_METHODS = {"default": 4, "fastest": 0, "slowest": 6}
_EXIF_FIELDS = (0x0110, 0x010F)  # Where ComfyUI keeps the prompt and the workflow.
_IMAGES_AND_PREFIX = {"images": ("IMAGE",), "filename_prefix": ("STRING", {"default": "ComfyUI"})}
_UNPICKLING_IS_SAFE = torch.__version__ >= "2.6"


class FileVAE:
    """What our nodes need of a ComfyUI VAE."""

    output_device = "cpu"

    def __init__(self, autoencoder: Autoencoder) -> None:
        self.tacit_autoencoder, self.device, self.vae_dtype = autoencoder, autoencoder.device, autoencoder.dtype
        self.first_stage_model = torch.nn.Module()  # The engine holds the weights.

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        return decode(self, latent, Options())

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        return encode(self, pixels, Options())


class _UntrustedFile(TensorFile):
    def _unpickle(self, zipped: bool) -> Any:
        # The file may have come with the workflow, and older torch runs code from it despite `weights_only`.
        if not _UNPICKLING_IS_SAFE:
            raise InputError(f"{self.path} is a torch file, which is safe to open from torch 2.6 on. Use safetensors.")
        return super()._unpickle(zipped)


class _ImageSaver(StockNode):
    OUTPUT_NODE = True
    RETURN_TYPES = ("IMAGE",)
    RETURN_NAMES = ("images",)

    def _new_paths(self, prefix: str, images: torch.Tensor, suffix: str, count: int = 1) -> list[Path]:
        _, height, width, channels = picture_shape(images.shape)
        check_channels(channels)
        prefix = prefix.replace("%width%", str(width)).replace("%height%", str(height))
        return self._names.new_paths(prefix, suffix, count)


def _saved(paths: Sequence[Path], images: torch.Tensor) -> dict[str, Any]:
    return {"ui": {"images": [host.output_entry(path) for path in paths]}, "result": (images,)}


def _pictures(images: torch.Tensor) -> Iterator[Image.Image]:
    progress = host.progress_bar(len(images))
    for index, image in enumerate(images):
        # Rounded down, as ComfyUI does, so that both give the same pixels.
        yield Image.fromarray((as_pictures(image).float().cpu() * 255).clamp(0, 255).byte().squeeze(-1).numpy())
        progress(index + 1, len(images))


def _check_axes(shape: Shape) -> None:
    """The VAE is not known yet, but every model's latent has a batch, channels and at least one more axis."""
    if len(shape) < 3:
        raise InputError(f"The file's tensor has shape {shape}, so it is no latent. Use a file from SaveLatent.")


class LoadLatent(StockNode):
    RETURN_TYPES = ("LATENT",)
    FILE_INPUT = "latent"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"latent": ([],)}}

    def find(self, name: str) -> Path:
        return _UntrustedFile(self._folders.input_file(name)).path

    def run(self, latent: str) -> tuple[dict[str, torch.Tensor]]:
        return ({"samples": load_latent(self.find(latent), _check_axes)},)


class VAELoader(StockNode):
    RETURN_TYPES = ("VAE",)
    FILE_INPUT = "vae_name"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae_name": ([],)}}

    def find(self, name: str) -> Path:
        return _UntrustedFile(self._folders.model_file("vae", name)).path

    def run(self, vae_name: str) -> tuple[FileVAE]:
        return (FileVAE(load_vae(self.find(vae_name), host.compute_device())),)


class VAEDecode(StockNode):
    RETURN_TYPES = ("IMAGE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"samples": ("LATENT",), "vae": ("VAE",)}}

    def run(self, samples: dict[str, Any], vae: FileVAE) -> tuple[torch.Tensor]:
        return (vae.decode(video_member(samples["samples"])).flatten(0, 1),)


class VAEEncode(StockNode):
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"pixels": ("IMAGE",), "vae": ("VAE",)}}

    def run(self, pixels: torch.Tensor, vae: FileVAE, **tiling: int) -> tuple[dict[str, torch.Tensor]]:
        return ({"samples": vae.encode(pixels)},)


class VAEEncodeTiled(VAEEncode):
    """The engine chooses its own tiles, which need no blending."""

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tiling = {
            "tile_size": ("INT", {"default": 512, "min": 64, "max": 4096}),
            "overlap": ("INT", {"default": 64, "min": 0, "max": 4096}),
            "temporal_size": ("INT", {"default": 64, "min": 8, "max": 4096}),
            "temporal_overlap": ("INT", {"default": 8, "min": 4, "max": 4096}),
        }
        return {"required": super().INPUT_TYPES()["required"] | tiling}


class SaveLatent(StockNode):
    OUTPUT_NODE = True
    RETURN_TYPES = ("LATENT",)
    RETURN_NAMES = ("samples",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"samples": ("LATENT",), "filename_prefix": ("STRING", {"default": "latents/ComfyUI"})}}

    def run(self, samples: dict[str, Any], filename_prefix: str) -> dict[str, Any]:
        [path] = self._names.new_paths(filename_prefix, ".latent")
        save_latent(samples["samples"], path, {key: json.dumps(value) for key, value in self._metadata.items()})
        return {"ui": {"latents": [host.output_entry(path)]}, "result": (samples,)}


class SaveImage(_ImageSaver):
    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": _IMAGES_AND_PREFIX}

    def run(self, images: torch.Tensor, filename_prefix: str) -> dict[str, Any]:
        texts = PngInfo()
        for key, value in self._metadata.items():
            texts.add_text(key, json.dumps(value))
        paths = self._new_paths(filename_prefix, images, ".png", len(images))
        try:
            for picture, path in zip(_pictures(images), paths, strict=True):
                with replacing(path, expendable=True) as scratch:
                    picture.save(scratch, "PNG", pnginfo=texts, compress_level=4)
        except BaseException:
            # The first frames would pass for a whole clip.
            for path in paths:
                path.unlink(missing_ok=True)
            raise
        return _saved(paths, images)


class SaveAnimatedWEBP(_ImageSaver):
    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        encoding = {
            "fps": ("FLOAT", {"default": 6.0, "min": 0.01, "max": 1000.0}),
            "lossless": ("BOOLEAN", {"default": True}),
            "quality": ("INT", {"default": 80, "min": 0, "max": 100}),
            "method": (list(_WEBP_METHODS),),
        }
        return {"required": _IMAGES_AND_PREFIX | encoding}

    def run(
        self, images: torch.Tensor, filename_prefix: str, fps: float, lossless: bool, quality: int, method: str
    ) -> dict[str, Any]:
        [path] = self._new_paths(filename_prefix, images, ".webp")
        first, *rest = _pictures(images)
        encoding: dict[str, Any] = {"duration": int(1000 / fps), "lossless": lossless, "quality": quality}
        encoding["exif"] = exif = Image.Exif()
        for field, (key, value) in zip(_EXIF_FIELDS, self._metadata.items(), strict=False):
            exif[field] = f"{key}:{json.dumps(value)}"
        with replacing(path) as scratch:
            first.save(scratch, "WEBP", save_all=True, append_images=rest, method=_WEBP_METHODS[method], **encoding)
        return _saved([path], images)


class PreviewAny(StockNode):
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"source": ("*",)}}

    def run(self, source: Any) -> dict[str, Any]:
        # torch abridges only long axes, and prints a tensor of many short ones in full.
        is_endless = isinstance(source, torch.Tensor) and math.prod(min(side, 6) for side in source.shape) > 6**5
        return with_report(report=f"A tensor of {describe(source)}" if is_endless else str(source))


STOCK_NODES = {
    "Load Latent": LoadLatent,
    "Load VAE": VAELoader,
    "Load Image": LoadImage,
    "Load Video": LoadVideo,
    "Get Video Components": GetVideoComponents,
    "VAE Decode": VAEDecode,
    "VAE Encode": VAEEncode,
    "VAE Encode (Tiled)": VAEEncodeTiled,
    "Save Latent": SaveLatent,
    "Save Image": SaveImage,
    "Save Animated WEBP": SaveAnimatedWEBP,
    "Preview as Text": PreviewAny,
}
"""By display name."""
