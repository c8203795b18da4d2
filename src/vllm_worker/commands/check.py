"""`vllm-worker check`: sends an endpoint a few jobs, and says how it did."""

import argparse
import base64
import io
import json
import time
import wave
from collections.abc import Iterator
from typing import NotRequired, TypedDict

import msgspec

from vllm_worker.client.callers import Body, Caller, caller_for
from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.jobs.request import AUDIO, CHAT, COMPLETIONS
from vllm_worker.system import environment

_FORMAT_VERSION = 1
_STREAMED_TOKENS = 128
_UNEXPECTED_REPLY = (
    msgspec.ValidationError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    OSError,
)
_EXAMPLES = """examples:
  vllm-worker check abc123xyz                        # with RUNPOD_API_KEY set
  vllm-worker check http://127.0.0.1:8000/v2/local   # what `vllm-worker serve` runs"""

Report = dict[str, object]


class _Startup(TypedDict):
    seconds: float
    phases: dict[str, float]
    cache: object


class _WorkerStatus(TypedDict):
    model: str
    context_length: int
    startup: dict[str, object]
    routes: NotRequired[list[str] | None]
    has_chat_template: NotRequired[bool | None]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-worker check",
        description="Send an endpoint a few small jobs. On RunPod, their time is billed.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("endpoint", help="its id or URL, or `local`")
    parser.add_argument(
        "--timeout", type=float, default=1800, help="seconds for each job (default: 1800)"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    arguments = parser.parse_args(argv)
    report: Report = {"format_version": _FORMAT_VERSION, "ok": False, "error": None}
    try:
        caller = caller_for(arguments.endpoint, environment.read(), arguments.timeout)
        for line in _check(caller, report):
            if not arguments.json:
                print(line, flush=True)
        report["ok"] = True
    except WorkerError as error:
        report["error"] = error.to_owners_dict()
        if not arguments.json:
            print(error)
    if arguments.json:
        print(json.dumps(report, indent=2))
    return int(not report["ok"])


def _check(caller: Caller, report: Report) -> Iterator[str]:
    try:
        yield from _steps(caller, report)
    except _UNEXPECTED_REPLY as error:
        message = f"The endpoint's replies are not the stock handler's ({type(error).__name__})."
        hint = "If it runs a handler of your own, or another image, send it a job of its own kind."
        raise WorkerError(Code.HANDLER_ERROR, message, hint) from None


def _steps(caller: Caller, report: Report) -> Iterator[str]:
    started = time.monotonic()
    status = msgspec.convert(caller.route("/worker/status"), _WorkerStatus)
    start = msgspec.convert(status["startup"], _Startup)
    report["model"] = status["model"]
    report["first_reply_seconds"] = _since(started)
    report["startup"] = status["startup"]
    phases = ", ".join(f"{name} {seconds:.1f}" for name, seconds in start["phases"].items())
    yield f"model:        {status['model']}, context {status['context_length']:,} tokens"
    yield f"first reply:  after {report['first_reply_seconds']:.1f} s"
    yield f"cold start:   {start['seconds']:.1f} s ({phases}); start-up cache: {start['cache']}"

    path, body = _request_for(status)
    started = time.monotonic()
    caller.route(path, body)
    report["whole_seconds"] = _since(started)
    yield f"whole job:    {path} in {report['whole_seconds']:.2f} s"
    if path in (CHAT, COMPLETIONS):
        tokens = min(_STREAMED_TOKENS, status["context_length"] // 2)
        report |= _time_a_stream(caller, path, body | {"max_tokens": tokens, "ignore_eos": True})
        first, speed = report["first_token_seconds"], report["tokens_per_second"]
        yield f"streamed job: first token after {first:.2f} s, {speed:.1f} tokens/s"
    if path.startswith("/v1/"):
        started = time.monotonic()
        caller.openai(path, body | {"model": status["model"]})
        report["openai_seconds"] = _since(started)
        yield f"OpenAI route: {path} in {report['openai_seconds']:.2f} s"
    yield "The endpoint works."


def _request_for(status: _WorkerStatus) -> tuple[str, Body]:
    routes = status.get("routes") or [CHAT, COMPLETIONS]
    chat: Body = {"messages": [{"role": "user", "content": "Tell me a story."}], "max_tokens": 16}
    requests: dict[str, Body | None] = {
        AUDIO[0]: {"file": _silence(), "language": "en", "max_completion_tokens": 8},
        CHAT: chat if status.get("has_chat_template", True) else None,
        COMPLETIONS: {"prompt": "Once upon a time", "max_tokens": 16},
        "/v1/embeddings": {"input": "Hello"},
        "/v1/rerank": {"query": "Hello", "documents": ["Hi", "Goodbye"]},
        "/classify": {"input": "Hello"},
        "/pooling": {"input": "Hello"},
    }
    suited = ((path, body) for path, body in requests.items() if body and path in routes)
    return next(suited, ("/tokenize", {"prompt": "Hello"}))


def _silence() -> str:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(16000))
    return base64.b64encode(file.getvalue()).decode()


def _time_a_stream(caller: Caller, path: str, body: Body) -> dict[str, float]:
    started = time.monotonic()
    marks = [(time.monotonic() - started, count) for count in caller.token_counts(path, body)]
    first, early = marks[0]
    last = marks[-1][0]
    total = max(count for _, count in marks)
    # A quick worker may have finished before the first poll.
    speed = (total - early) / (last - first) if total > early and last > first else total / last
    return {"first_token_seconds": round(first, 3), "tokens_per_second": round(speed, 1)}


def _since(started: float) -> float:
    return round(time.monotonic() - started, 3)
