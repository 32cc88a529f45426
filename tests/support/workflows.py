"""Graphs for the runner's tests, and ways to compare what comes of them."""

import json
from pathlib import Path

import av
import numpy as np

from comfyui_tacit.cli import main

EXAMPLES = Path(__file__).parents[2] / "workflows"
# What the browser exports for widgets of its own. No node reads them.
_BROWSER_WIDGETS = {"preview_markdown", "preview_text", "previewMode", "upload", "video-preview"}


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def decoding_graph():
    return {
        "latent": node("LoadLatent", latent="demo.latent"),
        "vae": node("VAELoader", vae_name="demo_vae.safetensors"),
        "decode": node("TacitVAEDecode", samples=["latent", 0], vae=["vae", 0]),
        "save": node("SaveImage", images=["decode", 0], filename_prefix="frame"),
    }


def without_browser_widgets(exported):
    return {
        node_id: entry | {"inputs": {k: v for k, v in entry["inputs"].items() if k not in _BROWSER_WIDGETS}}
        for node_id, entry in exported.items()
    }


def video_frames(path):
    with av.open(str(path)) as container:
        return np.stack(
            [frame.to_ndarray(format="rgb24", src_colorspace="ITU709") for frame in container.decode(video=0)]
        )


class Command:
    """`tacit run`, in this process. A workflow is a path, or data to save as JSON in `folder`."""

    def __init__(self, folder, capsys):
        self.folder, self.output, self._capsys = folder, folder / "output", capsys

    def __call__(self, workflow, *args):
        if not isinstance(workflow, Path):
            workflow = self.save("graph.json", json.dumps(workflow))
        self._capsys.readouterr()
        status = main(["run", str(workflow), "--output-dir", str(self.output), *map(str, args)])
        self.out, self.err = self._capsys.readouterr()
        return status

    def save(self, name, content):
        (self.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return self.folder / name

    def files(self, workflow, *args):
        assert self(workflow, "--json", *args) == 0, self.err
        return [Path(path) for path in json.loads(self.out)["files"]]

    def converted(self, workflow, *args):
        assert self(workflow, "--dry-run", *args) == 0, self.err
        return json.loads(self.out)

    def refusal(self, workflow, *args):
        assert self(workflow, *args) == 2, self.err
        assert not list(self.output.rglob("*.*"))
        return self.err
