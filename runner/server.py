"""Runs a graph on a ComfyUI server: queues it, follows its progress, and fetches what it saved."""

import asyncio
import contextlib
import itertools
import os
import sys
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from ..atomic import replacing
from ..comfyui.switch.names import PROMPT_FLAG, ROUTE
from ..errors import InputError, TacitError
from ..log import warn, warn_once
from .catalog import Catalog, NodeSpec
from .folders import Folders
from .graph import Graph, GraphError, Node, Problem, to_api
from .limits import SILENCE_SECONDS
from .report import Report, saved_names
from .uploads import local_files, taking_local_files

_CONNECT_SECONDS, _QUIET_SECONDS = 10, 2
_POLL_SECONDS, _CANCEL_SECONDS, _HISTORY_SECONDS = 0.1, 30, 60
_ADVICE = "this ComfyUI has no such node. Install the pack that provides it, or update ComfyUI."


class ConnectionLostError(TacitError):
    """A server that does not answer, or not as ComfyUI does."""


def _base_url(text: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"http://{text}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
    raise InputError(f"{text!r} is not a server's address. Give one such as http://127.0.0.1:8188.")


def _refusal(answer: dict[str, Any]) -> InputError:
    problems = [
        Problem(
            node_id,
            entry.get("class_type"),
            (error.get("extra_info") or {}).get("input_name"),
            f"{error.get('message')}: {error.get('details')}",
        )
        for node_id, entry in (answer.get("node_errors") or {}).items()
        for error in entry["errors"]
    ]
    error = answer.get("error")
    reason = f"{error.get('message')} {error.get('details') or ''}".strip() if isinstance(error, dict) else error
    return GraphError(problems) if problems else InputError(f"ComfyUI refused the workflow: {reason}")


def _untaken(path: Path) -> Path:
    names = itertools.chain([path], (path.with_stem(f"{path.stem} ({number})") for number in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(name))


async def _ask_for_a_sign_of_life(session: aiohttp.ClientSession) -> None:
    async with session.get("prompt") as response:
        await response.read()


class Client:
    def __init__(self, url: str, timeout: float = SILENCE_SECONDS) -> None:
        self._url, self.timeout = _base_url(url), timeout

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[aiohttp.ClientSession]:
        timeout = aiohttp.ClientTimeout(sock_connect=min(_CONNECT_SECONDS, self.timeout), sock_read=self.timeout)
        try:
            async with aiohttp.ClientSession(f"{self._url}/", timeout=timeout) as session:
                yield session
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise self.lost(getattr(error, "message", None) or str(error) or "it timed out") from error

    def lost(self, cause: str) -> ConnectionLostError:
        address = urlsplit(self._url).netloc.rpartition("@")[2]  # Without a password.
        return ConnectionLostError(f"No ComfyUI answers at {address} ({cause}). Check that it is running there.")

    @property
    def quiet_seconds(self) -> float:
        """After these, the server is asked whether it is still there."""
        return min(_QUIET_SECONDS, self.timeout / 4)

    async def sent(self, session: aiohttp.ClientSession, path: str, **body: Any) -> aiohttp.ClientResponse:
        """Posts a large body. Its timeout starts only once all is sent, which a server that has hung never allows."""
        sending = asyncio.ensure_future(session.post(path, **body))
        try:
            while not (await asyncio.wait([sending], timeout=self.quiet_seconds))[0]:
                await _ask_for_a_sign_of_life(session)
            return sending.result()
        finally:
            sending.cancel()
            await asyncio.wait([sending])  # Or else closing the session would wait for the rest to be sent.

    def get(self, path: str) -> Any:
        async def request() -> Any:
            async with self.session() as session, session.get(path, raise_for_status=True) as response:
                return await response.json()

        return asyncio.run(request())

    def post(self, path: str, body: dict[str, Any]) -> None:
        async def request() -> None:
            async with self.session() as session, session.post(path, json=body, raise_for_status=True):
                pass

        asyncio.run(request())

    def answers_at(self, path: str) -> bool:
        async def request() -> bool:
            async with self.session() as session, session.get(path) as response:
                return response.ok

        return asyncio.run(request())

    def upload(self, path: Path, subfolder: str) -> str:
        """Returns its name in the input folder. ComfyUI picks a new one rather than replace a different file."""

        async def request() -> Any:
            with path.open("rb") as file:
                form = aiohttp.FormData({"type": "input", "subfolder": subfolder}, quote_fields=False)
                form.add_field("image", file, filename=path.name)
                async with self.session() as session, await self.sent(session, "upload/image", data=form) as response:
                    if not response.ok:
                        fix = "Start it with a larger --max-upload-size, or copy" if response.status == 413 else "Copy"
                        raise InputError(
                            f"The server refuses {path} ({response.status}, {response.reason}). {fix} the file to its "
                            "input folder, and give --input-dir a folder without it."
                        )
                    return await response.json()

        answer = asyncio.run(request())
        return f"{answer['subfolder']}/{answer['name']}" if answer.get("subfolder") else str(answer["name"])

    def download(self, subfolder: str, name: str, path: Path) -> None:
        """Raises InputError if the server refuses this one file."""

        async def request(scratch: Path) -> None:
            query = {"filename": name, "subfolder": subfolder, "type": "output"}
            async with self.session() as session, session.get("view", params=query) as response:
                if not response.ok:
                    raise InputError(f"it answers {response.status} ({response.reason}) when asked for {name!r}.")
                with scratch.open("wb") as file:
                    async for block in response.content.iter_chunked(2**20):
                        file.write(block)

        with replacing(path) as scratch:
            asyncio.run(request(scratch))


class ServerRunner:
    def __init__(self, client: Client, folders: Folders, report: Report, fetches: bool = True) -> None:
        """Without `fetches`, the server itself reads the input folder and writes into the output folder."""
        self._client, self._folders, self._report, self._fetches = client, folders, report, fetches
        self._prompt_id = str(uuid.uuid4())
        self._graph: Graph = {}
        self._unfetched = 0
        self._extra_data: dict[str, Any] = {}
        self._infos = client.get("object_info")
        self.catalog = Catalog(self._infos, self._describe, _ADVICE)

    def _describe(self, class_type: str) -> NodeSpec:
        spec = NodeSpec.from_info(self._infos[class_type], {})
        return taking_local_files(class_type, spec, self._folders) if self._fetches else spec

    def accelerate(self) -> None:
        """Turns the switch on, for this run alone."""
        if not self._client.answers_at(ROUTE):
            raise InputError("--accelerate needs this pack on the server. Install or update it there, and restart.")
        self._extra_data[PROMPT_FLAG] = True

    def _upload_inputs(self) -> bool:
        """Returns whether all kept their names."""
        names: dict[Path, str] = {}
        kept_names = True
        for node, name, path in local_files(self._graph, self.catalog, self._folders):
            relative = path.relative_to(self._folders.input)
            if path not in names:
                names[path] = self._client.upload(path, "/".join(relative.parts[:-1]))
                print(f"Uploaded {path} as {names[path]}.", file=sys.stderr)
            node.inputs[name] = names[path]
            kept_names &= names[path] == relative.as_posix()
        return kept_names

    def run(self, graph: Graph, ui_workflow: dict[str, Any] | None) -> None:
        self._graph = graph
        if self._fetches and not self._upload_inputs():
            ui_workflow = None  # On that server, the canvas would open other files than those that were used.
        try:
            failure = asyncio.run(self._queue_and_follow(ui_workflow))
        except (KeyboardInterrupt, GraphError):
            self._cancel()
            raise
        # What was saved before a failure is still worth having.
        for node_id, shown in self._history().get("outputs", {}).items():
            node = graph.get(node_id) or Node(node_id, self._class_of(node_id), {})
            self._report.results(node, shown, list(self._files(shown)))
        if failure:
            raise TacitError(failure)
        if self._unfetched:
            raise TacitError(
                f"{self._unfetched} of the run's files could not be fetched. Look in the server's output folder."
            )

    def _class_of(self, node_id: str) -> str:
        return self._graph[node_id].class_type if node_id in self._graph else "made by another node"

    async def _queue_and_follow(self, ui_workflow: dict[str, Any] | None) -> str | None:
        """Returns why the run failed, if it did."""
        client_id = uuid.uuid4().hex
        body = {"prompt": to_api(self._graph), "client_id": client_id, "prompt_id": self._prompt_id}
        body["extra_data"] = self._extra_data | ({"extra_pnginfo": {"workflow": ui_workflow}} if ui_workflow else {})
        async with (
            self._client.session() as session,
            session.ws_connect("ws", params={"clientId": client_id}, max_msg_size=0) as socket,
        ):
            async with await self._client.sent(session, "prompt", json=body) as response:
                if response.status != 400:
                    response.raise_for_status()
                answer = await response.json()
            self._prompt_id = answer.get("prompt_id", self._prompt_id)
            # ComfyUI accepts a graph of which only some outputs are valid.
            if response.status == 400 or answer.get("node_errors"):
                raise _refusal(answer)
            has_started = False
            async for message in self._messages(session, socket):
                event = message.json() if message.type == aiohttp.WSMsgType.TEXT else {}
                kind, data = event.get("type"), event.get("data")
                if isinstance(data, dict) and data.get("prompt_id") == self._prompt_id:
                    if kind in ("execution_success", "execution_error", "execution_interrupted"):
                        return self._ending(kind, data)
                    has_started = True
                    self._show(kind, data)
                elif kind == "status" and not has_started:
                    await self._check_place_in_queue(session)
        raise self._client.lost("it closed the connection during the run")

    async def _messages(
        self, session: aiohttp.ClientSession, socket: aiohttp.ClientWebSocketResponse
    ) -> AsyncIterator[aiohttp.WSMessage]:
        """A slow node sends nothing, so a quiet server is asked a question. That times out if it has hung."""
        while not socket.closed:
            try:
                yield await socket.receive(self._client.quiet_seconds)
            except asyncio.TimeoutError:
                await _ask_for_a_sign_of_life(session)

    async def _check_place_in_queue(self, session: aiohttp.ClientSession) -> None:
        """The server sends no word to a run that someone clears from its queue."""
        async with session.get("queue", raise_for_status=True) as response:
            queue = await response.json()
        running, pending = ([item[1] for item in queue[key]] for key in ("queue_running", "queue_pending"))
        if running and self._prompt_id in pending:
            warn_once("ComfyUI is busy, so this run waits in its queue.")
        if self._prompt_id not in running + pending:
            async with session.get(f"history/{self._prompt_id}", raise_for_status=True) as response:
                if self._prompt_id not in await response.json():
                    raise TacitError("The run was removed from the server's queue before it started.")

    def _show(self, kind: str | None, data: dict[str, Any]) -> None:
        if kind == "executing" and data.get("node") is not None:
            self._report.start(data["node"], self._class_of(data["node"]))
        elif kind == "progress":
            self._report.progress(data["value"], data["max"])
        elif kind == "execution_cached":
            for node_id in data["nodes"]:
                self._report.cached(node_id, self._class_of(node_id))

    def _ending(self, kind: str, data: dict[str, Any]) -> str | None:
        if kind == "execution_success":
            self._report.finish()
            return None
        self._report.close_bar()
        node = f"node {data.get('node_id')} ({data.get('node_type')})"
        if kind == "execution_interrupted":
            return f"The run was cancelled on the server, at {node}."
        return f"{node}: {str(data.get('exception_message')).strip() or data.get('exception_type')}"

    def _history(self) -> dict[str, Any]:
        # It is written a moment after the last message.
        deadline = time.monotonic() + _HISTORY_SECONDS
        while self._prompt_id not in (history := self._client.get(f"history/{self._prompt_id}")):
            if time.monotonic() > deadline:
                raise TacitError("ComfyUI kept no record of the run. Its results are in the server's output folder.")
            time.sleep(_POLL_SECONDS)
        return history[self._prompt_id]

    def _files(self, shown: dict[str, Any]) -> Iterator[Path]:
        for subfolder, name in saved_names(shown):
            if not self._fetches:
                yield self._folders.output / subfolder / name
                continue
            try:
                path = _untaken(self._folders.output_path(f"{subfolder}/{name}" if subfolder else name))
                self._client.download(subfolder, name, path)
            except InputError as error:
                warn(f"A result stays on the server: {error}")
                self._unfetched += 1
            else:
                yield path

    def _is_running(self) -> bool:
        return any(item[1] == self._prompt_id for item in self._client.get("queue")["queue_running"])

    def _cancel(self) -> None:
        with contextlib.suppress(ConnectionLostError):
            self._client.post("queue", {"delete": [self._prompt_id]})
            # Older servers interrupt whatever runs, which may be someone else's.
            if self._is_running():
                warn("Waiting for ComfyUI to stop the run. Press Ctrl-C again to leave at once.")
                self._client.post("interrupt", {"prompt_id": self._prompt_id})
            # Gives the node time to remove a half-written file.
            deadline = time.monotonic() + _CANCEL_SECONDS
            while self._is_running() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
