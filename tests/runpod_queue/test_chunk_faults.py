"""A stream gets each chunk once, or ends with an error event."""

import asyncio
import contextlib
import json
import time
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.runpod_queue.rig import code_of
from vllm_worker.emulator.worker_api import ChunkFault
from vllm_worker.runpod_queue import Notice, notice_like, sdk, sender
from vllm_worker.system import timers

pytestmark = pytest.mark.anyio

OUTPUTS = ["a", "b", "c"]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(sender, "_FIRST_PAUSES", ())
    monkeypatch.setattr(sender, "_PAUSE", 0.01)


async def run(rig, *faults, outputs=OUTPUTS):
    rig.faults.chunk_faults.extend([None, *faults])
    rig.start()
    return await rig.finish({"outputs": outputs})


@pytest.mark.parametrize(("status", "times"), [(400, 2), (403, 1), (429, 5), (503, 5), (521, 5)])
async def test_a_chunk_that_plainly_did_not_arrive_is_sent_again(rig, status, times):
    job = await run(rig, *[ChunkFault(False, status)] * times)
    assert job.unread_chunks == job.result["output"] == OUTPUTS


async def test_a_chunk_that_stays_refused_is_followed_by_an_event_alone(rig):
    job = await run(rig, *[ChunkFault(False, 400)] * 3)
    *text, event = job.unread_chunks
    assert (text, event["failure"]["code"]) == (["a"], "result_refused")
    assert job.result["output"] == OUTPUTS


async def test_the_job_fails_if_its_reader_cannot_be_told(rig):
    job = await run(rig, *[ChunkFault(False, 400)] * 6)
    assert (job.unread_chunks, code_of(job)) == (["a"], "result_refused")


async def test_only_a_lone_whole_reply_may_do_without_its_event(rig):
    rig.faults.chunk_faults.extend([ChunkFault(False, 400)] * 12)
    rig.start(new_notice=lambda *_: Notice("event", is_needed=False))
    assert (await rig.finish({"outputs": ["a"]})).result == {"output": ["a"]}
    assert code_of(await rig.finish({"outputs": OUTPUTS})) == "result_refused"


@pytest.mark.parametrize("is_taken", [True, False])
@pytest.mark.parametrize("status", [None, 500, 502, 504])
async def test_a_chunk_that_may_have_arrived_is_never_sent_again(rig, status, is_taken):
    job = await run(rig, ChunkFault(is_taken, status), ChunkFault(False, status))
    *text, event = job.unread_chunks
    assert text == (["a", "b"] if is_taken else ["a"])
    assert (event["failure"]["code"], event["error"]["retryable"]) == ("delivery_failed", True)
    assert job.result["output"] == OUTPUTS


@pytest.mark.parametrize("name", ["", "event: delta\n"])
async def test_a_handlers_own_server_sent_events_end_with_one(rig, name):
    job = await run(rig, ChunkFault(True), outputs=[f"{name}data: 1\n\n"] * 3)
    head, _, data = job.unread_chunks[2].partition("data: ")
    assert head == ("event: error\n" if name else "")
    assert json.loads(data)["error"]["code"] == "delivery_failed"


class Platform:
    """Takes chunks. On a connection that it has forgotten it takes none, and hangs up."""

    def __init__(self):
        self.taken, self.links, self.forgotten = [], set(), set()
        self.port, self.reply = 0, None

    async def open(self):
        self._runner = web.ServerRunner(web.Server(self._take), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]

    async def close(self):
        await self._runner.cleanup()

    async def _take(self, request):
        self.links.add(request.transport)
        if request.transport in self.forgotten:
            request.transport.abort()
            return web.Response()
        self.taken.append((await request.json())["output"])
        reply, self.reply = self.reply, None
        return await reply(request) if reply else web.Response()


@contextlib.asynccontextmanager
async def streaming(monkeypatch):
    platform = Platform()
    await platform.open()
    monkeypatch.setenv("RUNPOD_WEBHOOK_POST_STREAM", f"http://127.0.0.1:{platform.port}/$ID?a=1")
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(platform.close)
        ours = await stack.enter_async_context(sdk.Sdk())
        yield platform, sender.Sender(ours.posts, "j", notice_like).stream


@pytest.mark.parametrize("clock", ["monotonic", "time"])
async def test_a_connection_that_went_stale_in_a_pause_is_not_used(monkeypatch, clock):
    clocks = SimpleNamespace(monotonic=lambda: 0, time=lambda: 0)
    monkeypatch.setattr(timers, "time", clocks)
    async with streaming(monkeypatch) as (platform, stream):
        await stream("a")
        await stream("b")
        assert len(platform.links) == 1
        platform.forgotten |= platform.links
        setattr(clocks, clock, time.time)
        await stream("c")
        assert platform.taken == OUTPUTS


async def test_an_outage_that_refuses_connections_loses_nothing(monkeypatch, caplog):
    async with streaming(monkeypatch) as (platform, stream):
        await platform.close()
        sending = asyncio.create_task(stream("a"))
        while "ClientConnectorError" not in caplog.text and not sending.done():
            await asyncio.sleep(0.01)
        await platform.open()
        await sending
        assert platform.taken == ["a"]


async def test_a_reply_that_breaks_off_after_its_status_counts(monkeypatch):
    async def cut(request):
        response = web.StreamResponse(headers={"Content-Length": "9"})
        await response.prepare(request)
        await response.write(b"{")
        request.transport.close()
        return response

    async with streaming(monkeypatch) as (platform, stream):
        platform.reply = cut
        await stream("a")
        await stream("b")
        assert platform.taken == ["a", "b"]


async def test_a_reply_that_never_comes_ends_the_stream(monkeypatch):
    monkeypatch.setattr(sender, "_POST_SECONDS", 0.5)
    async with streaming(monkeypatch) as (platform, stream):
        platform.reply = lambda _: asyncio.Event().wait()
        await stream("a")
        await stream("b")
        assert (platform.taken[0], platform.taken[1]["failure"]["code"]) == ("a", "delivery_failed")
        assert "b" not in platform.taken
