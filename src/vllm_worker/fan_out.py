"""Runs a job that is several requests."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from vllm_worker.engine.call import App, Call, Message, Receive, Send, current_call
from vllm_worker.errors import WorkerError
from vllm_worker.jobs import JobContext, Request
from vllm_worker.jobs.chat_list import ChatList, ChatReply

T = TypeVar("T")

# Enough to fill an engine, and few enough that their memory does not count.
_AT_ONCE = 512


async def in_order(
    work: Callable[[int], Coroutine[Any, Any, T]], numbers: Iterable[int]
) -> AsyncGenerator[T, None]:
    """Runs the pieces side by side. One that raises, or closing this, cancels the others."""
    waiting = iter(numbers)
    tasks: deque[asyncio.Task[T]] = deque()
    try:
        while True:
            for number in itertools.islice(waiting, _AT_ONCE - len(tasks)):
                tasks.append(asyncio.create_task(work(number)))
                await asyncio.sleep(0)  # lets other jobs in between the starts
            if not tasks:
                return
            yield await tasks.popleft()
    finally:
        for task in tasks:
            task.cancel()
            task.add_done_callback(lambda done: done.cancelled() or done.exception())


async def ask_each_chat(
    app: App, request: Request, context: JobContext, scope: Message, receive: Receive, send: Send
) -> None:
    """As an app, it answers with the joined replies of `app` to the request's chats."""
    outer, joined = current_call.get(), ChatList(request, context)
    assert outer
    streams = False

    async def write(content_type: bytes, body: bytes, *, more: bool) -> None:
        if not streams:
            headers = [(b"content-type", content_type)]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body, "more_body": more})

    async def ask(prompt: int) -> None:
        nonlocal streams
        reply, finished = ChatReply(), False
        one = replace(request, body=request.chats[prompt], chats=(), prompts=1)
        call = Call(app, one, reply, job=outer.job)
        try:
            while not finished:
                await call.wait_for_news()
                finished = call.finished
                outer.reached_engine |= call.reached_engine
                if isinstance(call.error, WorkerError):
                    raise call.error.about(f"Prompt {prompt}")
                if events := joined.take(prompt, reply):
                    await write(b"text/event-stream", events, more=True)
                    streams = True
            outer.first_token_at = outer.first_token_at or call.first_token_at
        finally:
            call.abort()

    await receive()
    hang_up = asyncio.ensure_future(receive())
    hang_up.add_done_callback(lambda _: outer.task.cancel())
    async with contextlib.aclosing(in_order(ask, range(request.prompts))) as done:
        async for _ in done:
            pass
    await write(
        b"application/json", joined.last_events() if streams else joined.whole(), more=False
    )
