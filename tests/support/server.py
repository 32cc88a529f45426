"""A real ComfyUI server on loopback, with this pack in custom_nodes/."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 240
# A proxy from the environment must not be asked for loopback.
_open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class Server:
    def __init__(self, base, port, process):
        self.base, self.url, self._process = base, f"http://127.0.0.1:{port}", process

    @property
    def log(self):
        return (self.base / "log.txt").read_text(encoding="utf-8", errors="replace")

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with _open_url(self.url + path, data, timeout=60) as response:
            content = response.read()
            return json.loads(content) if response.headers.get_content_type() == "application/json" else content

    def wait_for(self, path):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if answer := self.request(path):
                    return answer
            time.sleep(0.2)
        raise AssertionError(f"ComfyUI did not answer {path}:\n{self.log}")

    def run(self, graph):
        """The history entry of an API-format graph, once it has ended."""
        prompt_id = self.request("/prompt", {"prompt": graph})["prompt_id"]
        return self.wait_for(f"/history/{prompt_id}")[prompt_id]


@contextlib.contextmanager
def running_server(comfyui_dir, base, *flags, front_end=False, api_nodes=False):
    for folder in ("custom_nodes", "input", "output", "user", "models/vae", "front end"):
        (base / folder).mkdir(parents=True, exist_ok=True)
    left_out = shutil.ignore_patterns(".*", "tests", "build", "__pycache__")
    shutil.copytree(ROOT, base / "custom_nodes" / "ComfyUI-Tacit", ignore=left_out)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        *(sys.executable, "main.py", "--listen", "127.0.0.1", "--port", str(port), "--base-directory", base),
        *(() if front_end else ("--front-end-root", base / "front end")),
        *(() if api_nodes else ("--disable-api-nodes",)),
        *("--database-url", "sqlite:///:memory:", "--disable-auto-launch", *flags),
    ]
    # ComfyUI imports its modules from beside main.py.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    with (base / "log.txt").open("wb") as log:
        process = subprocess.Popen(command, cwd=comfyui_dir, env=environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            server = Server(base, port, process)
            server.wait_for("/system_stats")
            yield server
        finally:
            process.kill()
            process.wait()
