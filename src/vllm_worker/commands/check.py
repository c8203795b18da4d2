"""`vllm-worker check`: sends an endpoint a few jobs, and judges its replies."""

import argparse
import base64
import io
import json
import time
import wave
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import msgspec

from vllm_worker.client.callers import Body, Caller, caller_for
from vllm_worker.client.expectations import Expectation, read_expectations, text_of
from vllm_worker.client.scores import Scores, read_scores, score, write_scores
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.jobs.request import AUDIO, CHAT, COMPLETIONS
from vllm_worker.system import environment
from vllm_worker.system.wording import shorten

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
  vllm-worker check chat                             # with RUNPOD_API_KEY set
  vllm-worker check chat --jobs checks.jsonl --compare before.json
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
    has_own_handler: NotRequired[bool]
    vocabulary_size: NotRequired[int]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-worker check",
        description="Send an endpoint a few small jobs. On RunPod, their time is billed.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("endpoint", help="its name, id or URL, or `local`")
    parser.add_argument(
        "--timeout", type=float, default=1800, help="seconds for each job (default: 1800)"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add = parser.add_argument
    add("--jobs", type=Path, metavar="FILE", help="your own jobs, and the replies you expect")
    add("--save", type=Path, metavar="FILE", help="keep this run's logprobs")
    add("--compare", type=Path, metavar="FILE", help="fail if the logprobs differ from those")
    add("--tolerance", type=float, default=0.1, help="their mean difference (default: 0.1)")
    arguments = parser.parse_args(argv)
    report: Report = {"format_version": _FORMAT_VERSION, "ok": False, "error": None}
    try:
        for line in _check(arguments, report):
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


def _check(arguments: argparse.Namespace, report: Report) -> Iterator[str]:
    expectations = read_expectations(arguments.jobs) if arguments.jobs else {}
    earlier = read_scores(arguments.compare) if arguments.compare else None
    if arguments.save and arguments.save.exists():
        read_scores(arguments.save)  # no other file is overwritten
    caller = caller_for(arguments.endpoint, environment.read(), arguments.timeout)
    scores = None
    try:
        status = yield from _ask_status(caller, report)
        yield from _send_standard_jobs(caller, status, report)
        scores = yield from _judge_numbers(caller, status, report)
    except (WorkerError, *_UNEXPECTED_REPLY) as error:
        if not _is_refusal(error, report):
            raise
        cause = error.code if isinstance(error, WorkerError) else type(error).__name__
        message = f"The endpoint does not answer every standard job in the usual way ({cause})."
        if not expectations:
            hint = "If it runs a handler of your own, give jobs of its own kind with --jobs."
            raise WorkerError(Code.HANDLER_ERROR, message, hint) from None
        yield f"{message} So only your own jobs count."
    yield from _send_own_jobs(caller, expectations, report)
    if scores is None and (earlier or arguments.save):
        message = "This endpoint gives no logprobs of a prompt, so none can be saved or compared."
        raise WorkerError(Code.CHECK_FAILED, message, "Its handler must pass /v1/completions on.")
    if scores and earlier:
        distance = report["logprob_difference"] = scores.distance_to(earlier)
        yield f"compared:     the logprobs differ by {distance:.4f} on average"
        if not distance <= arguments.tolerance:
            message = (
                f"The logprobs differ from the saved run's by more than {arguments.tolerance:g}."
            )
            raise WorkerError(Code.CHECK_FAILED, message, "If that is meant, raise --tolerance.")
    if scores and arguments.save:
        write_scores(arguments.save, scores)
    yield "The endpoint works."


def _is_refusal(error: Exception, report: Report) -> bool:
    """Whether a handler of the owner's may just not take such a job."""
    if not isinstance(error, WorkerError):
        return True
    is_ours = error.code in (Code.CHECK_FAILED, Code.NOT_A_NUMBER, Code.UNAUTHORIZED)
    may_have_handler = report.get("has_own_handler", error.code != Code.RUNPOD_REFUSED)
    return bool(may_have_handler and _is_jobs_fault(error) and not is_ours)


def _is_jobs_fault(error: WorkerError) -> bool:
    return error.blame is Blame.REQUEST or error.code == Code.JOB_FAILED


def _ask_status(caller: Caller, report: Report) -> Generator[str, None, _WorkerStatus]:
    started = time.monotonic()
    status = msgspec.convert(caller.route("/worker/status"), _WorkerStatus)
    start = msgspec.convert(status["startup"], _Startup)
    report["model"] = status["model"]
    report["has_own_handler"] = status.get("has_own_handler", False)
    report["first_reply_seconds"] = _since(started)
    report["startup"] = status["startup"]
    phases = ", ".join(f"{name} {seconds:.1f}" for name, seconds in start["phases"].items())
    yield f"model:        {status['model']}, context {status['context_length']:,} tokens"
    yield f"first reply:  after {report['first_reply_seconds']:.1f} s"
    yield f"cold start:   {start['seconds']:.1f} s ({phases}); start-up cache: {start['cache']}"
    return status


def _send_standard_jobs(caller: Caller, status: _WorkerStatus, report: Report) -> Iterator[str]:
    path, body = _request_for(status)
    started = time.monotonic()
    reply = caller.route(path, body)
    report["whole_seconds"] = _since(started)
    yield f"whole job:    {path} in {report['whole_seconds']:.2f} s"
    if path in (CHAT, COMPLETIONS):
        text = report["reply"] = text_of({"choices": cast(Body, reply)["choices"]})
        yield f"reply:        {_quoted(text)}"
        if not text.strip():
            raise _empty_reply()
        tokens = min(_STREAMED_TOKENS, status["context_length"] // 2)
        report |= _time_a_stream(caller, path, body | {"max_tokens": tokens, "ignore_eos": True})
        first, speed = report["first_token_seconds"], report["tokens_per_second"]
        yield f"streamed job: first token after {first:.2f} s, {speed:.1f} tokens/s"
    if path.startswith("/v1/"):
        started = time.monotonic()
        caller.openai(path, body | {"model": status["model"]})
        report["openai_seconds"] = _since(started)
        yield f"OpenAI route: {path} in {report['openai_seconds']:.2f} s"


def _judge_numbers(
    caller: Caller, status: _WorkerStatus, report: Report
) -> Generator[str, None, Scores | None]:
    if COMPLETIONS not in (status.get("routes") or ()) or "vocabulary_size" not in status:
        return None
    scores = score(caller, status["model"])
    report["loss"] = round(scores.loss, 4)
    yield f"loss:         {scores.loss:.2f} for each token of ordinary text"
    scores.check_against_chance(status["vocabulary_size"])
    return scores


def _send_own_jobs(
    caller: Caller, expectations: Mapping[int, Expectation], report: Report
) -> Iterator[str]:
    results: list[dict[str, object]] = []
    report["jobs"] = results
    for number, expectation in expectations.items():
        try:
            outcome = caller.job(expectation.input)
        except WorkerError as error:
            if not _is_jobs_fault(error):
                raise
            outcome = error
        fault = expectation.fault_in(outcome)
        results.append({"line": number, "fault": fault})
        reply = outcome.code if isinstance(outcome, WorkerError) else _quoted(text_of(outcome))
        yield f"{f'line {number}:':<14}{f'FAILED: {fault}' if fault else reply}"
    failed = [str(result["line"]) for result in results if result["fault"]]
    if failed:
        message = f"These lines did not get the expected reply: {', '.join(failed)}."
        raise WorkerError(Code.CHECK_FAILED, message, "Correct the endpoint, or what you expect.")


def _quoted(text: str) -> str:
    return json.dumps(shorten(text, 300), ensure_ascii=False)


def _empty_reply() -> WorkerError:
    hint = "Check the model's chat template and weights with `vllm-worker doctor`."
    return WorkerError(Code.CHECK_FAILED, "The endpoint's reply is empty.", hint)


def _request_for(status: _WorkerStatus) -> tuple[str, Body]:
    routes = status.get("routes") or [CHAT, COMPLETIONS]
    brief: Body = {"max_tokens": 16, "temperature": 0}
    chat = brief | {"messages": [{"role": "user", "content": "Tell me a story."}]}
    requests: dict[str, Body | None] = {
        AUDIO[0]: {"file": _silence(), "language": "en", "max_completion_tokens": 8},
        CHAT: chat if status.get("has_chat_template", True) else None,
        COMPLETIONS: brief | {"prompt": "Once upon a time"},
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
    if not any(count for _, count in marks):
        raise _empty_reply()
    first, early = marks[0]
    last = marks[-1][0]
    total = max(count for _, count in marks)
    # A quick worker may have finished before the first poll.
    speed = (total - early) / (last - first) if total > early and last > first else total / last
    return {"first_token_seconds": round(first, 3), "tokens_per_second": round(speed, 1)}


def _since(started: float) -> float:
    return round(time.monotonic() - started, 3)
