"""Text to image in a real ComfyUI server whose matrix products fail, under TACIT_SAFE_GEMM=1."""

import numpy as np
from PIL import Image

from support.server import running_server

HELPER = """
import importlib, sys, torch

def module(name):
    [pack] = [loaded for loaded in sys.modules if loaded.endswith("ComfyUI-Tacit")]
    return importlib.import_module(name, pack)

def fail(*args, **kwargs):
    raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasSgemm`")

library = torch.library.Library("aten", "IMPL")

class SeededCheckpoint:
    FUNCTION, RETURN_TYPES = "load", ("MODEL", "CLIP", "VAE")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"break_cublas": ("BOOLEAN",)}}

    def load(self, break_cublas):
        from comfy.sd1_clip import SD1Tokenizer

        seeded, cpu = module(".benchmarks.seeded.sd15"), torch.device("cpu")
        for name in ("mm", "addmm", "bmm", "baddbmm", "_convolution") * break_cublas:
            library.impl(name, fail, "CPU")
        clip = seeded.seeded_clip(cpu, narrow=True)
        clip.tokenizer = SD1Tokenizer()
        return seeded.seeded_unet(cpu, torch.float32, True), clip, seeded.seeded_vae(cpu, torch.float32, True)

NODE_CLASS_MAPPINGS = {"SeededCheckpoint": SeededCheckpoint}
"""


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def image_of(server, break_cublas, with_nodes):
    graph = {"checkpoint": node("SeededCheckpoint", break_cublas=break_cublas)}
    links = {}
    for index, stage in enumerate(("Model", "CLIP", "VAE")):
        graph[stage] = node(f"TacitSafeGEMM{stage}", **{stage.lower(): ["checkpoint", index]})
        links[stage] = [stage, 0] if with_nodes else ["checkpoint", index]
    sampling = {"seed": 0, "steps": 2, "cfg": 2, "sampler_name": "euler", "scheduler": "normal", "denoise": 1}
    prompts = {"positive": ["cat", 0], "negative": ["blur", 0]}
    graph |= {
        **{text: node("CLIPTextEncode", text=text, clip=links["CLIP"]) for text in ("cat", "blur")},
        "empty": node("EmptyLatentImage", width=32, height=32, batch_size=1),
        "sample": node("KSampler", model=links["Model"], latent_image=["empty", 0], **prompts, **sampling),
        "decode": node("VAEDecode", samples=["sample", 0], vae=links["VAE"]),
        "save": node("SaveImage", images=["decode", 0], filename_prefix="image"),
    }
    history = server.run(graph)
    assert history["status"]["status_str"] == "success", server.log
    [saved] = history["outputs"]["save"]["images"]
    return np.array(Image.open(server.base / "output" / saved["filename"])).astype(int)


def test_the_picture_is_the_same_with_the_nodes_and_without(comfyui_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("TACIT_SAFE_GEMM", "1")
    (tmp_path / "custom_nodes").mkdir()
    (tmp_path / "custom_nodes" / "seeded_checkpoint.py").write_text(HELPER)
    with running_server(comfyui_dir, tmp_path, "--cpu") as server:
        healthy = image_of(server, break_cublas=False, with_nodes=False)
        assert healthy.std() > 10
        assert "Safe GEMM runs" not in server.log
        for with_nodes in (False, True):
            assert abs(image_of(server, True, with_nodes) - healthy).max() <= 1
        assert server.log.count("Safe GEMM runs fp32 products on cpu") == 1
