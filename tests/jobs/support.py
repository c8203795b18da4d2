"""A job context on the installed vLLM's facts, and replies written the way vLLM writes them."""

import functools
import json
from collections.abc import Iterable
from typing import Any

import pytest

from vllm_worker.errors import Blame, WorkerError
from vllm_worker.jobs import JobContext, Presenter, parse_job
from vllm_worker.jobs.routes import INFERENCE_ROUTES
from vllm_worker.vllm_facts.facts import load_facts

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
DONE = b"data: [DONE]\n\n"
NATIVE_STREAM = {"messages": HELLO, "stream": True}
OPENAI_STREAM = {"openai_input": NATIVE_STREAM}

ROUTES = {
    **dict.fromkeys((*sorted(INFERENCE_ROUTES), "/sleep"), frozenset({"POST"})),
    **dict.fromkeys(("/v1/models", "/metrics", "/health"), frozenset({"GET"})),
    "/v1/responses/{response_id}": frozenset({"GET"}),
    "/v1/responses/{response_id}/cancel": frozenset({"POST"}),
}


@functools.cache
def context(**changes: Any) -> JobContext:
    return JobContext(served_model="served", routes=ROUTES, facts=load_facts(), **changes)


def body_of(job: object) -> dict[str, Any]:
    return json.loads(parse_job(job, context()).body)


def refusal(job: object, **changes: Any) -> WorkerError:
    with pytest.raises(WorkerError) as caught:
        parse_job(job, context(**changes))
    assert caught.value.blame is Blame.REQUEST
    return caught.value


def presenter_for(job: object, **changes: Any) -> Presenter:
    return Presenter(parse_job(job, context(**changes)), context(**changes))


def streaming(job: object, **changes: Any) -> Presenter:
    presenter = presenter_for(job, **changes)
    presenter.start(200, "text/event-stream; charset=utf-8")
    return presenter


def compact(data: object) -> bytes:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode()


def event(data: object, name: str = "") -> bytes:
    return (f"event: {name}\n" if name else "").encode() + b"data: " + compact(data) + b"\n\n"


def chunk(text: str, *, index: int = 0, count: int | None = None, **choice: Any) -> bytes:
    fields = {"index": index, "delta": {"content": text}, "logprobs": None, "finish_reason": None}
    data: dict[str, Any] = {"id": "chatcmpl-1", "model": "served", "choices": [fields | choice]}
    if count is not None:
        data["usage"] = {"prompt_tokens": 7, "completion_tokens": count}
    return event(data)


def totals(count: int, prompt: int = 7) -> bytes:
    return event({"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": count}})


def drain(presenter: Presenter, pieces: Iterable[bytes]) -> tuple[list[Any], WorkerError | None]:
    """Feed the pieces with a take after each, as the worker does, to the reply's end."""
    outputs: list[Any] = []
    try:
        for piece in pieces:
            presenter.feed(piece)
            outputs += presenter.take()
        presenter.end()
        while taken := presenter.take():
            outputs += taken
    except WorkerError as error:
        return outputs, error
    return outputs, None


def objects(sse: str) -> list[Any]:
    return [json.loads(line[6:]) for line in sse.split("\n") if line.startswith("data: {")]
