"""Batches, lists of chats and a handler's calls, on the real request path with a scripted app."""

import asyncio
import json
from dataclasses import replace

import pytest

import vllm_worker
from testbed.heavy_jobs import history
from testbed.scripted_engine import runner_on, scripted_worker
from tests.jobs.support import DONE, chunk, drain, event, objects, streaming, totals
from vllm_worker.errors import WorkerError
from vllm_worker.jobs import size_limits
from vllm_worker.limits import JobLimits

CHATS = {"prompt": ["a", "b", "c"], "apply_chat_template": True}


class Echo:
    """Answers each chat with its last message, and notes how many it had at once."""

    def __init__(self):
        self.running = self.most = 0

    async def __call__(self, scope, receive, send):
        body = json.loads((await receive())["body"])
        text = body["messages"][-1]["content"]
        self.running += 1
        self.most = max(self.most, self.running)
        if text == "endless":
            await receive()
        for _ in range(100):
            await asyncio.sleep(0)
        self.running -= 1
        status, kind = 200, b"application/json"
        usage = {"prompt_tokens": 7, "completion_tokens": 1, "total_tokens": 8}
        if text == "bad":
            status, reply = 400, json.dumps({"error": {"message": "No.", "code": 400}}).encode()
        elif body.get("stream"):
            kind = b"text/event-stream"
            reply = (
                chunk(text, finish_reason="stop") + event({"choices": [], "usage": usage}) + DONE
            )
        else:
            choice = {"index": 0, "message": {"content": text}}
            reply = json.dumps({"id": text[:9], "choices": [choice], "usage": usage}).encode()
        headers = [(b"content-type", kind)]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": reply})


def run(job_input, app=None, handler=vllm_worker.handler, outputs=None, **context):
    outputs = [] if outputs is None else outputs

    async def main():
        worker = scripted_worker(app=app or Echo())
        worker.context = replace(worker.context, **context)
        async with asyncio.timeout(60):
            async for output in runner_on(worker, handler).run_job({"input": job_input}):
                outputs.append(output)

    asyncio.run(main())
    return outputs


async def gathering(job):
    yield len(await asyncio.gather(*map(vllm_worker.generate, job["input"])))


@pytest.mark.parametrize(
    ("limit", "item"),
    [
        ({"max_job_bytes": 3500}, {"messages": history(1, "a" * 1000)}),
        ({"max_job_values": 100}, {"messages": history(10)}),
        ({"max_job_messages": 30}, {"messages": history(10)}),
        ({"max_job_sequences": 30}, {"messages": history(1), "n": 10}),
    ],
    ids=["bytes", "values", "messages", "sequences"],
)
def test_a_handlers_calls_hold_no_more_at_once_than_one_may(limit, item):
    app = Echo()
    assert run([item] * 20, app, gathering, limits=JobLimits(**limit)) == [20]
    assert app.most == 3


@pytest.mark.parametrize(
    "job",
    [{"batch": [{"messages": history(1)}] * 20}, CHATS | {"prompt": ["a"] * 20}],
    ids=["batch", "chats"],
)
def test_a_job_with_more_messages_in_all_than_the_limit_is_served_in_turns(job):
    app = Echo()
    [output] = run(job, app, limits=JobLimits(max_job_messages=3))
    assert (output["usage"]["output"], app.most) == (20, 3)


def test_a_stream_that_is_not_being_read_keeps_no_room_from_its_own_reader():
    async def handler(job):
        async for _ in vllm_worker.stream(job["input"]):
            yield (await vllm_worker.generate(job["input"]))["choices"][0]["tokens"]

    one = JobLimits(max_job_messages=1)
    assert run({"messages": history(1)}, handler=handler, limits=one)[0] == ["ok"]


def test_a_call_that_is_given_up_while_it_waits_leaves_the_room_to_the_next():
    async def handler(job):
        first, waiting = (
            asyncio.create_task(vllm_worker.generate({"messages": history(1, "endless")}))
            for _ in range(2)
        )
        while not app.running:
            await asyncio.sleep(0)
        waiting.cancel()
        first.cancel()
        yield (await vllm_worker.generate({"messages": history(1)}))["choices"][0]["tokens"]

    app = Echo()
    assert run({}, app, handler, limits=JobLimits(max_job_messages=1)) == [["ok"]]


@pytest.mark.parametrize(
    "job",
    [{"batch": [{"messages": history(1, "a" * 400)}] * 3}, CHATS | {"prompt": ["a" * 400] * 3}],
)
def test_results_are_too_large_together(job, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_RESULT_BYTES", 1000)
    with pytest.raises(WorkerError, match="result_too_large"):
        run(job)


def test_a_list_of_chats_is_one_reply_by_itself_and_inside_a_batch():
    [whole] = run(CHATS | {"user_id": 1})
    assert [(one["index"], one["tokens"]) for one in whole["choices"]] == [
        (0, ["a"]),
        (1, ["b"]),
        (2, ["c"]),
    ]
    assert (whole["usage"]["input"], whole["usage"]["output"], len(whole["warnings"])) == (21, 3, 1)
    [batch] = run({"batch": [CHATS, CHATS | {"prompt": ["a", "bad"]}]})
    good, bad = batch["results"]
    assert good["output"]["choices"] == whole["choices"]
    assert bad["error"]["message"].startswith("Prompt 1: ")


@pytest.mark.parametrize("raw_openai_output", [True, False])
def test_a_list_of_chats_streams_in_both_formats(raw_openai_output):
    job = CHATS | {"stream": True}
    chunks = run(job, raw_openai_output=raw_openai_output)
    texts = ["".join(t for one in chunks for t in one["choices"][at]["tokens"]) for at in range(3)]
    assert (texts, chunks[-1]["usage"]) == (["a", "b", "c"], {"input": 21, "output": 3})
    text = "".join(run(job, raw_openai_output=raw_openai_output, native_stream_format="sse"))
    choices = [one["choices"][0] for one in objects(text)]
    assert [(one["index"], one["delta"]["content"]) for one in choices] == list(enumerate("abc"))
    assert (text.count("[DONE]"), text.endswith(DONE.decode())) == (1, True)


def test_a_bad_chat_ends_the_stream_with_its_index_and_stops_the_others():
    outputs, app = [], Echo()
    with pytest.raises(WorkerError, match="Prompt 1: "):
        run(CHATS | {"prompt": ["a", "bad", "endless"], "stream": True}, app, outputs=outputs)
    assert outputs[0]["choices"][0]["tokens"] == ["a"]
    assert [one["finish_reason"] for one in outputs[-1]["choices"]] == ["stop", "error", "error"]


def streamed_list(prompts, text="word", ending=None, pieces=4, **choice):
    """As an engine with a quick reader gives it: one event at a time."""
    events = [
        chunk(text, index=at, count=1, **choice) for at in range(prompts) for _ in range(pieces)
    ]
    presenter = streaming({"prompt": ["a"] * prompts, "stream": True})
    return drain(
        presenter, [*events, totals(pieces * prompts) + DONE if ending is None else ending]
    )


def test_a_native_stream_is_linear_in_its_prompts_and_each_choice_keeps_its_place():
    sizes = {}
    for prompts in (200, 2000):
        chunks, error = streamed_list(prompts)
        assert (error, chunks[0]["choices"][0]["tokens"]) == (None, ["word"])
        assert {len(one["choices"]) for one in chunks} == {prompts}
        for pieces in zip(*(one["choices"] for one in chunks), strict=True):
            assert [text for piece in pieces for text in piece["tokens"]] == ["word"] * 4
        sizes[prompts] = len(json.dumps(chunks))
    assert sizes[2000] < 11 * sizes[200]
    assert sizes[2000] < 1_000_000


def test_what_a_chunk_has_waited_for_is_handed_out_before_a_failure():
    chunks, error = streamed_list(100, ending=b"")
    assert error.code == "reply_cut_short"
    assert json.dumps(chunks).count("word") == 400


@pytest.mark.parametrize("heavy", [{"text": "😀" * 100}, {"logprobs": {"tokens": ["é" * 300]}}])
def test_a_chunk_that_has_waited_still_fits_the_platform(heavy):
    chunks, error = streamed_list(4096, pieces=1, **heavy)
    assert error is None
    assert all(map(size_limits.fits_chunk, chunks))
