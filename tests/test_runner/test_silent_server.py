"""`tacit run --server` ends when a server stops answering, and only then."""

import asyncio
import contextlib
import socket
import threading

import pytest
from aiohttp import web

from comfyui_tacit.runner.server import Client, ConnectionLostError

from support.workflows import node

GRAPH = {"1": node("Slow")}
INFO = {"Slow": {"display_name": "Slow", "input": {"required": {}}, "output": [], "output_node": True}}


@contextlib.contextmanager
def server_with_a_slow_node(answers):
    async def follow(request):
        await (events := web.WebSocketResponse()).prepare(request)
        finished = {"type": "execution_success", "data": {"prompt_id": "run"}}
        if answers:
            loop.call_later(1.5, loop.create_task, events.send_json(finished))
        async for _ in events:
            pass
        return events

    def answering(body):
        async def answer(_):
            return web.json_response(body)

        return answer

    async def queue_length(_):
        if not answers:
            await over.wait()
        return web.json_response({})

    over = asyncio.Event()
    app, loop = web.Application(), asyncio.new_event_loop()
    app.router.add_get("/ws", follow)
    app.router.add_get("/prompt", queue_length)
    app.router.add_get("/object_info", answering(INFO))
    app.router.add_post("/prompt", answering({"prompt_id": "run"}))
    app.router.add_get("/history/run", answering({"run": {}}))
    loop.run_until_complete((runner := web.AppRunner(app)).setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield f"127.0.0.1:{runner.addresses[0][1]}"
    finally:
        loop.call_soon_threadsafe(over.set)
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def test_a_server_that_accepts_and_sends_nothing_is_given_up(tacit_run):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert tacit_run(GRAPH, "--server", f"127.0.0.1:{silent.getsockname()[1]}", "--timeout", 0.2) == 1
    assert "No ComfyUI answers" in tacit_run.err


def test_so_is_one_that_falls_silent_during_the_run(tacit_run):
    with server_with_a_slow_node(answers=False) as address:
        assert tacit_run(GRAPH, "--server", address, "--timeout", 1) == 1
    assert "No ComfyUI answers" in tacit_run.err
    assert "closed the connection" not in tacit_run.err


def test_and_one_that_stops_taking_an_upload(tmp_path):
    (tmp_path / "a.mp4").write_bytes(bytes(2**25))  # More than the sockets' buffers hold.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        (rescue := threading.Timer(10, silent.close)).start()
        with pytest.raises(ConnectionLostError, match="Timeout"):
            Client(f"127.0.0.1:{silent.getsockname()[1]}", 0.2).upload(tmp_path / "a.mp4", "")
        assert silent.fileno() >= 0, "It waited until the server was closed."
        rescue.cancel()


def test_a_quiet_node_that_outlasts_the_timeout_is_no_fault(tacit_run):
    with server_with_a_slow_node(answers=True) as address:
        assert tacit_run(GRAPH, "--server", address, "--timeout", 1) == 0, tacit_run.err


@pytest.mark.parametrize("seconds", ["0", "nan", "1e9", "soon"])
def test_a_timeout_out_of_range_is_refused(tacit_run, seconds):
    with pytest.raises(SystemExit, match="2"):
        tacit_run(GRAPH, "--timeout", seconds)
