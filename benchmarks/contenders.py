"""The decoders that `tacit bench decode` compares, each as a way to build its decode function."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..kernels.routes import open_route
from ..nodes import TacitVAEDecode
from ..vae.decoder import Decoder
from ..vae.families import recognise
from ..vae.model import Model
from . import rivals

DTYPE = torch.bfloat16

Decode = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Contender:
    name: str
    frames_on: str
    """"host": from a latent on the host to frames there. "GPU": the latent starts and the frames stay on the GPU."""
    build: Callable[[], Decode]


def tacit_model(weights: rivals.Weights, device: torch.device, dtype: torch.dtype = DTYPE) -> Model:
    description, stored_keys = recognise({key: tuple(weight.shape) for key, weight in weights.items()})
    return Model(description, {name: weights[key] for name, key in stored_keys.items()}, device, dtype)


def tacit_decoder(weights: rivals.Weights, device: torch.device) -> Decoder:
    return Decoder(tacit_model(weights, device))


def available_contenders(weights: rivals.Weights, device: torch.device, with_comfyui: bool) -> list[Contender]:
    def tacit(output_device: torch.device | str, route: str = "auto") -> Decode:
        decoder = tacit_decoder(weights, device)
        return lambda latent: decoder.decode(latent, output_device=output_device, route=route)

    def tacit_node() -> Decode:
        vae = rivals.comfyui_vae(weights, device, DTYPE)
        return lambda latent: TacitVAEDecode().decode({"samples": latent}, vae)[0]

    def comfyui_model() -> Decode:
        model = rivals.comfyui_vae(weights, device, DTYPE).first_stage_model
        model.decoder.to(device), model.conv2.to(device)
        return lambda latent: model.decode(latent.to(DTYPE))

    contenders = [
        Contender("Tacit", "host", lambda: tacit("cpu")),
        Contender("Tacit", "GPU", lambda: tacit(device)),
        Contender("Tacit, route torch", "host", lambda: tacit("cpu", "torch")),
    ]
    if open_route("auto", device, DTYPE, []).name == "sm90":
        # What most other cards run.
        contenders.append(Contender("Tacit, route sm80", "host", lambda: tacit("cpu", "sm80")))
    if with_comfyui:
        contenders += [
            Contender("Tacit node in ComfyUI", "host", tacit_node),
            Contender("ComfyUI VAE.decode", "host", lambda: rivals.comfyui_vae(weights, device, DTYPE).decode),
            Contender("ComfyUI model alone", "GPU", comfyui_model),
        ]
    if importlib.util.find_spec("fastvae") and importlib.util.find_spec("diffusers"):
        contenders.append(Contender("fastvae", "GPU", lambda: rivals.fastvae_decoder(weights, device, DTYPE).decode))
    return contenders
