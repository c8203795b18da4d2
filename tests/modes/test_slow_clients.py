"""HTTP mode's own server, with a script in vLLM's place."""

import asyncio
import contextlib
import os
import signal
import socket
import tracemalloc

import httpx
import pytest

from testbed.scripted_engine import scripted_worker
from vllm_worker.modes import http, http_body

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def serving(**variables):
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    task = asyncio.create_task(http._serve(scripted_worker(variables), [listener]))
    try:
        async with httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{address[1]}", trust_env=False
        ) as client:
            assert (
                await client.get(variables.get("HEALTH_CHECK_PATH", "/ping"))
            ).status_code == 200
        yield address
    finally:
        os.kill(os.getpid(), signal.SIGTERM)
        await asyncio.wait_for(task, 20)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().remove_signal_handler(number)


async def half_a_body(address, megabytes=0, length=30_000_000):
    reader, writer = await asyncio.open_connection(*address)
    writer.write(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n{" % length
    )
    for _ in range(megabytes):
        writer.write(b" " * 10**6)
        await writer.drain()
    return reader, writer


@pytest.mark.parametrize(("timeout", "status"), [("0.2", b"504"), ("", b"408")])
async def test_half_a_body_is_ended_in_time(monkeypatch, timeout, status):
    monkeypatch.setattr(http_body, "STALL_SECONDS", 1)
    async with serving(REQUEST_TIMEOUT=timeout, HEALTH_CHECK_PATH="/alive") as address:
        reader, _writer = await half_a_body(address)
        reply = await asyncio.wait_for(reader.read(), 20)
    assert (reply.split()[1], b"request_timeout" in reply) == (status, True)


async def test_a_body_past_the_limit_is_refused_before_it_is_sent():
    async with serving() as address:
        reader, writer = await half_a_body(address, length=32_000_001)
        assert b" 413 " in await asyncio.wait_for(reader.readline(), 20)
        writer.close()


async def test_half_bodies_take_little_memory_and_hold_up_no_exit():
    async with serving() as address:
        tracemalloc.start()
        clients = [await half_a_body(address, 10) for _ in range(10)]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 20 * 10**6
    for reader, _ in clients:
        assert b"The worker is stopping" in await reader.read()
