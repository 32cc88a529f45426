"""The decoders that the benchmarks compare, each as a way to build its decode function."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...comfyui.host import VAE
from ...kernels.routes import open_route
from ...nodes import TacitVAEDecode
from ...vae.autoencoder import Autoencoder, load_vae
from ...vae.engine.memory import CPU
from . import rivals
from .measure import Decode, speed_columns, with_winograd_column
from .report import Row

DTYPE = torch.bfloat16
ALGORITHMS = ("auto", "winograd")
"""`tacit bench geforce` compares the first with the direct algorithm."""


@dataclass(frozen=True)
class Contender:
    name: str
    frames_on: str
    """"host": from a latent on the host to frames there. "GPU": the latent starts and the frames stay on the GPU."""
    build: Callable[[], Decode]

    @property
    def labels(self) -> Row:
        return {"decoder": self.name, "frames on": self.frames_on}

    def speed(self, latent: torch.Tensor, device: torch.device, runs: int) -> Row:
        """After a warm-up on the same latent."""
        decode, latent = self.build(), latent.to(device) if self.frames_on == "GPU" else latent
        decode(latent)
        return speed_columns(lambda: with_winograd_column(decode, latent), runs)


def tacit_decoder(weights: rivals.Weights, device: torch.device) -> Autoencoder:
    return load_vae(weights, device, DTYPE)


def tacit_contender(
    decoder: Callable[[], Autoencoder], output_device: torch.device, route: str = "auto", algorithm: str = "auto"
) -> Contender:
    name = "Tacit" + (f", {algorithm}" if algorithm != "auto" else "") + (f", route {route}" if route != "auto" else "")
    return Contender(
        name,
        "host" if output_device == CPU else "GPU",
        lambda: functools.partial(decoder().decode, output_device=output_device, route=route, algorithm=algorithm),
    )


def node_contender(host_vae: Callable[[], VAE], algorithm: str = "auto") -> Contender:
    def build() -> Decode:
        vae = host_vae()
        return lambda latent: TacitVAEDecode().decode({"samples": latent}, vae, algorithm=algorithm)[0]

    return Contender("Tacit node in ComfyUI" + (f", {algorithm}" if algorithm != "auto" else ""), "host", build)


def stock_contender(host_vae: Callable[[], VAE]) -> Contender:
    return Contender("ComfyUI VAE.decode", "host", lambda: host_vae().decode)


def fastvae_if_installed(weights: rivals.Weights, device: torch.device) -> list[Contender]:
    if importlib.util.find_spec("fastvae") and importlib.util.find_spec("diffusers"):
        return [Contender("fastvae", "GPU", lambda: rivals.fastvae_decoder(weights, device, DTYPE).decode)]
    return []


def runs_sm90(device: torch.device) -> bool:
    """Such a card is also timed on sm80, which is what most other cards run."""
    return open_route("auto", device, DTYPE, []).name == "sm90"


def available_contenders(weights: rivals.Weights, device: torch.device, with_comfyui: bool) -> list[Contender]:
    decoder = functools.partial(tacit_decoder, weights, device)
    host_vae = functools.partial(rivals.comfyui_vae, weights, device, DTYPE)

    def comfyui_model() -> Decode:
        model = host_vae().first_stage_model
        model.decoder.to(device), model.conv2.to(device)
        return lambda latent: model.decode(latent.to(DTYPE))

    contenders = [tacit_contender(decoder, place, algorithm=name) for name in ALGORITHMS for place in (CPU, device)]
    contenders.append(tacit_contender(decoder, CPU, "torch"))
    if runs_sm90(device):
        contenders.append(tacit_contender(decoder, CPU, "sm80"))
    if with_comfyui:
        contenders += [
            *(node_contender(host_vae, name) for name in ALGORITHMS),
            stock_contender(host_vae),
            Contender("ComfyUI model alone", "GPU", comfyui_model),
        ]
    return contenders + fastvae_if_installed(weights, device)
