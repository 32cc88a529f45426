"""`--vae` as a file on Hugging Face, served here from loopback."""

import hashlib
import http.server
import threading

import pytest
from huggingface_hub import constants

from comfyui_tacit.cli import main

from support.models import latent_of, save_latent

FILE = "/owner/wan/resolve/main/split%20files/vae.safetensors"


@pytest.fixture
def downloads(vae_file, tmp_path, monkeypatch):
    content, served = vae_file.read_bytes(), []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            found = self.path == FILE
            self.send_response(200 if found else 404)
            if not found:
                self.send_header("X-Error-Code", "EntryNotFound" if "/owner/wan/" in self.path else "RepoNotFound")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content) * found))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            if self.path == FILE:
                served.append(self.path)
                self.wfile.write(content)

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        save_latent(latent_of(1, 2, 2), "a.latent")
        yield served
        server.shutdown()


def decode(vae, output="out.safetensors"):
    return main(["decode", "a.latent", "--vae", str(vae), "-o", output])


def test_the_file_is_downloaded_once_and_decodes_like_a_local_one(downloads, vae_file, tmp_path):
    assert decode(vae_file, "local.safetensors") == 0
    for address in (
        "hf://owner/wan/split files/vae.safetensors",
        "hf://owner/wan@main/split files/vae.safetensors",
        f"https://huggingface.co{FILE}?download=true",
    ):
        assert decode(address) == 0
        assert (tmp_path / "out.safetensors").read_bytes() == (tmp_path / "local.safetensors").read_bytes()
    assert downloads == [FILE]


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("hf://owner/wan", "hf://OWNER/REPOSITORY/FILE"),
        ("hf://owner/wan/absent.safetensors", "has no file absent.safetensors"),
        ("hf://owner/other/vae.safetensors", "no repository owner/other"),
    ],
)
def test_a_wrong_address_is_explained(downloads, capsys, address, words):
    assert decode(address) == 2
    assert words in capsys.readouterr().err


def test_offline_the_cached_file_serves_and_another_is_explained(downloads, monkeypatch, capsys):
    assert decode("hf://owner/wan/split files/vae.safetensors") == 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert decode("hf://owner/wan/split files/vae.safetensors") == 0
    assert decode("hf://owner/wan/other.safetensors") == 1
    assert "Cannot reach Hugging Face" in capsys.readouterr().err
