"""The real request path on a script in vLLM's place, for what needs no engine."""

import asyncio
import json
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from vllm_worker import api
from vllm_worker.engine.call import App, Message, Receive, Send
from vllm_worker.jobs import JobContext
from vllm_worker.modes.launch import program_of
from vllm_worker.serving.job_runner import JobRunner
from vllm_worker.serving.worker import Worker
from vllm_worker.settings import load_settings
from vllm_worker.vllm_facts.facts import load_facts

_EVENT = (
    b'data: {"id":"cmpl-0123456789abcdef","object":"text_completion","created":1,"model":"m",'
    b'"choices":[{"index":0,"text":" word","logprobs":null,"finish_reason":%s,"stop_reason":null}],'
    b'"usage":{"prompt_tokens":5,"total_tokens":%d,"completion_tokens":%d}}\n\n'
)


async def word_by_word(scope: Message, receive: Receive, send: Send) -> None:
    """Gives every request one " word" on each turn of the event loop."""
    body = json.loads((await receive())["body"])
    tokens = body["max_tokens"]
    kind = b"text/event-stream" if body.get("stream") else b"application/json"
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]})
    if not body.get("stream"):
        usage = {"prompt_tokens": 5, "completion_tokens": tokens}
        reply = {"choices": [{"text": " word" * tokens}], "usage": usage}
        await send({"type": "http.response.body", "body": json.dumps(reply).encode()})
        return
    for count in range(1, tokens + 1):
        event = _EVENT % (b'"length"' if count == tokens else b"null", count + 5, count)
        await send({"type": "http.response.body", "body": event, "more_body": True})
        await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def scripted_worker(variables: Mapping[str, str] = {}, app: App = word_by_word) -> Worker:
    facts = load_facts()
    routes = dict.fromkeys(facts.request_fields, frozenset({"POST"}))
    context = JobContext(served_model="m", routes=routes, facts=facts)
    engine: Any = SimpleNamespace(app=app, dead=False, is_stopped=False, steps=0, pending=0)
    return Worker(load_settings(variables, facts), engine, context, {})


def runner_on(worker: Worker, handler: Callable[[Any], Any] = api.handler) -> JobRunner:
    """As after `vllm_worker.start(handler)`."""

    async def get_worker() -> Worker:
        return worker

    return JobRunner(get_worker, program_of(handler, None))
