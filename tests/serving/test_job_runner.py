"""Handlers of every kind on the real request path, with a script in vLLM's place."""

import asyncio
import contextlib
import json
import logging
import threading

import numpy
import pytest

import vllm_worker
from testbed.harness import native_text
from testbed.scripted_engine import runner_on, scripted_worker, word_by_word
from vllm_worker.modes import outside_jobs
from vllm_worker.runpod_queue import Result
from vllm_worker.serving.program import Program
from vllm_worker.startup import starter
from vllm_worker.startup.attempt import StartAttempt
from vllm_worker.system import fork_safety

pytestmark = pytest.mark.anyio

SHORT = {"prompt": "a private prompt", "max_tokens": 3}
ENDLESS = {"prompt": "Go", "max_tokens": 10**9, "stream": True}


@pytest.fixture(autouse=True)
def readable_log(caplog):
    caplog.set_level(logging.INFO, "vllm_worker")


class App:
    """Counts the requests that are open, and ends each when its caller hangs up."""

    def __init__(self):
        self.open = 0

    async def __call__(self, scope, receive, send):
        request = await receive()
        self.open += 1
        answer = asyncio.create_task(word_by_word(scope, lambda: asyncio.sleep(0, request), send))
        await receive()
        answer.cancel()
        self.open -= 1

    async def until(self, count):
        async with asyncio.timeout(10):
            while self.open != count:
                await asyncio.sleep(0.001)


async def run(handler, job_input=SHORT, app=word_by_word, **variables):
    runner = runner_on(scripted_worker(variables, app), handler)
    return [output async for output in runner.run_job({"id": "j", "input": job_input})]


async def failure(handler, job_input=SHORT, **options):
    with pytest.raises(vllm_worker.WorkerError) as raised:
        await run(handler, job_input, **options)
    return raised.value


def log_line(caplog):
    [line] = [message for message in caplog.messages if message.startswith("job {")]
    return json.loads(line.removeprefix("job "))


async def test_generate_gives_a_whole_reply_though_the_input_asks_for_a_stream():
    async def handler(job):
        return (await vllm_worker.generate(job["input"]))["choices"][0]["text"]

    assert await run(handler, SHORT | {"stream": True}) == [Result(" word" * 3)]
    routed = {"openai_route": "/v1/completions", "openai_input": SHORT | {"stream": True}}
    assert await run(handler, routed) == [Result(" word" * 3)]


async def test_stream_streams_a_native_job_unless_it_says_not_to():
    async def handler(job):
        async for chunk in vllm_worker.stream(job["input"]):
            yield chunk

    streamed = await run(handler)
    assert len(streamed) > 1
    [whole] = await run(handler, SHORT | {"stream": False})
    assert native_text(streamed) == native_text([whole]) == " word" * 3


async def test_a_jobs_requests_run_at_once_and_make_one_log_line(caplog):
    async def handler(job):
        return len(await asyncio.gather(*(vllm_worker.generate(SHORT) for _ in range(5))))

    assert await run(handler) == [Result(5)]
    line = log_line(caplog)
    assert (line["input_tokens"], line["output_tokens"], line["outcome"]) == (25, 15, "completed")


@pytest.mark.parametrize("ending", ["cancel", "return", "raise"])
async def test_a_jobs_requests_end_with_it_even_in_tasks_of_their_own(ending):
    app, tasks = App(), []

    async def read():
        async for _ in vllm_worker.stream(ENDLESS):
            pass

    async def handler(job):
        tasks.extend(asyncio.create_task(read()) for _ in range(3))
        await app.until(3)
        if ending == "cancel":
            asyncio.current_task().cancel()
            await asyncio.sleep(60)
        assert ending == "return"

    await asyncio.gather(run(handler, app=app), return_exceptions=True)
    await app.until(0)
    await asyncio.wait(tasks, timeout=10)
    assert [task.cancelled() for task in tasks] == [True] * 3


async def test_leaving_a_stream_early_frees_the_engine_while_the_job_goes_on():
    app = App()

    async def handler(job):
        async for _ in vllm_worker.stream(ENDLESS):
            break
        await app.until(0)
        return "freed"

    assert await run(handler, app=app) == [Result("freed")]


@pytest.mark.parametrize("in_group", [False, True])
async def test_an_uncaught_worker_error_is_the_stock_handlers(in_group):
    async def handler(job):
        if not in_group:
            return await vllm_worker.generate(job["input"])
        async with asyncio.TaskGroup() as group:
            group.create_task(vllm_worker.generate(job["input"]))

    bad = {"prompt": "x", "temprature": 1}
    ours, stock = await failure(handler, bad), await failure(vllm_worker.handler, bad)
    assert ours.to_json() == stock.to_json()
    assert ours.code == "unknown_field"


@pytest.mark.parametrize("kind", [ValueError, SystemExit, StopIteration, asyncio.CancelledError])
async def test_any_other_exception_is_named_to_the_caller_and_the_prompt_is_not_logged(
    kind, caplog
):
    def handler(job):
        raise kind(job["input"]["prompt"])

    error = await failure(handler)
    assert (error.code, error.to_dict()["retryable"]) == ("handler_error", False)
    assert kind is not ValueError or "test_job_runner.py:" in error.message
    assert SHORT["prompt"] not in error.message
    assert SHORT["prompt"] not in caplog.text
    assert log_line(caplog)["outcome"] == "handler_error"


@pytest.mark.parametrize("output", [{1, 2}, float("nan"), b"bytes"])
async def test_an_output_that_is_not_json_is_named(output):
    assert "not JSON" in (await failure(lambda job: {"a": output})).message


async def result_of(handler):
    runner = runner_on(scripted_worker(), handler)
    aggregate = runner.new_aggregate()
    async for output in runner.run_job({"id": "j", "input": {}}):
        aggregate.add(output)
    return aggregate.outputs()


async def test_each_yield_is_kept_as_it_was_when_it_was_yielded():
    def handler(job):
        progress = {"done": []}
        for step in range(3):
            progress["done"].append(step)
            yield progress

    assert await result_of(handler) == [{"done": [0]}, {"done": [0, 1]}, {"done": [0, 1, 2]}]


async def test_numpys_values_and_whatever_else_json_can_spell_reach_the_result():
    def handler(job):
        yield from (numpy.float64(0.5), numpy.float32(0.5), numpy.arange(2), numpy.str_("a"))
        yield {numpy.float64(1): numpy.bool_(True), None: "\ud83d"}

    assert await result_of(handler) == [0.5, 0.5, [0, 1], "a", {"1.0": True, "null": "\ud83d"}]
    assert "not JSON" in (await failure(lambda job: numpy.float32("nan"))).message


@pytest.mark.parametrize("wrapped", [False, True])
async def test_generate_leaves_its_input_as_it_came(wrapped):
    asked = {"batch": ["a", SHORT], "sampling_params": {"max_new_tokens": 1}, "stream": False}
    asked = {"input": asked} if wrapped else asked
    before = json.dumps(asked)

    async def handler(job):
        return [(await vllm_worker.generate(asked))["usage"]["output"] for _ in range(2)]

    assert await run(handler) == [Result([4, 4])]
    assert json.dumps(asked) == before


@pytest.mark.parametrize(
    ("returned", "result"),
    [
        (None, Result(None)),
        ([1], Result([1])),
        ({"a": 1, "refresh_worker": True}, Result({"a": 1}, refresh_worker=True)),
        ({"error": "No."}, Result({}, "No.")),
        ({"a": 1, "error": None}, Result({"a": 1})),
    ],
)
async def test_a_returned_value_means_what_it_does_to_the_sdk(returned, result):
    assert await run(lambda job: returned) == [result]


async def test_plain_functions_run_side_by_side_and_can_reach_the_engine():
    both = threading.Barrier(2, timeout=10)

    def handler(job):
        both.wait()
        return asyncio.run(vllm_worker.generate(job["input"]))["choices"][0]["text"]

    runner = runner_on(scripted_worker(), handler)

    async def one():
        return [output async for output in runner.run_job({"id": "j", "input": SHORT})]

    assert await asyncio.gather(one(), one()) == [[Result(" word" * 3)]] * 2


async def test_a_plain_generator_streams_and_an_error_key_ends_it():
    def handler(job):
        yield from ("a", {"error": "No."}, "never")

    assert await run(handler) == ["a", Result({}, "No.")]


async def test_request_timeout_bounds_the_handlers_own_code_but_not_its_own_timeouts():
    async def sleeps(job):
        await asyncio.sleep(60)

    async def times_out(job):
        raise TimeoutError

    assert (await failure(sleeps, REQUEST_TIMEOUT="0.05")).code == "request_timeout"
    assert (await failure(times_out, REQUEST_TIMEOUT="60")).code == "handler_error"


@pytest.mark.parametrize("relays", [True, False])
async def test_only_a_relayed_stream_ends_in_the_engines_error_event(relays):
    async def handler(job):
        async for chunk in vllm_worker.stream(ENDLESS):
            yield chunk if relays else {"own": "shape"}

    runner = runner_on(scripted_worker({"REQUEST_TIMEOUT": "0.05"}, App()), handler)
    last = None
    with contextlib.suppress(vllm_worker.WorkerError):
        async for output in runner.run_job({"id": "j", "input": {}}):
            last = output
    assert last.get("failure", {}).get("code") == ("request_timeout" if relays else None)


async def test_the_stock_handler_can_be_wrapped_and_raises_inside():
    async def handler(job):
        try:
            return [output async for output in vllm_worker.handler(job)]
        except vllm_worker.WorkerError as error:
            return error.code

    assert native_text((await run(handler))[0].output) == " word" * 3
    assert await run(handler, {"promt": "x"}) == [Result("unknown_field")]


async def whole_text(how):
    if how == "generate":
        return (await vllm_worker.generate(SHORT))["choices"][0]["text"]
    outputs = (
        vllm_worker.stream(SHORT) if how == "stream" else vllm_worker.handler({"input": SHORT})
    )
    return native_text([output async for output in outputs])


@pytest.mark.parametrize("how", ["generate", "stream", "handler"])
class TestEveryWayToTheEngine:
    @pytest.fixture(autouse=True)
    def no_way_but_the_job(self, monkeypatch):
        monkeypatch.setattr(outside_jobs, "_starter", "a job must not look for a starter")

    async def test_from_a_plain_handler(self, how):
        assert await run(lambda job: asyncio.run(whole_text(how))) == [Result(" word" * 3)]

    async def test_from_a_task_that_a_job_left_behind(self, how):
        job_is_over, tasks = asyncio.Event(), []

        async def later():
            await job_is_over.wait()
            return await whole_text(how)

        async def handler(job):
            tasks.append(asyncio.create_task(later()))

        await run(handler)
        job_is_over.set()
        assert await tasks[0] == " word" * 3

    @pytest.mark.parametrize("in_thread", [False, True])
    async def test_from_on_start_and_from_its_threads(self, how, in_thread, monkeypatch):
        texts = []

        async def on_start():
            texts.append(await whole_text(how))

        def in_a_thread_of_its_own():
            thread = threading.Thread(target=lambda: asyncio.run(on_start()))
            thread.start()
            thread.join()

        async def start_engine(attempt):
            attempt.on_start.begin()
            await asyncio.sleep(0)
            return scripted_worker()

        monkeypatch.setattr(StartAttempt, "run", start_engine)
        monkeypatch.setattr(fork_safety, "_hazards", [])
        monkeypatch.setattr(starter, "deadline", lambda *_: contextlib.nullcontext())
        program = Program(on_start=in_a_thread_of_its_own if in_thread else on_start)
        outside_jobs.share(starter.Starter(program))
        async with asyncio.timeout(60):
            await outside_jobs.find_starter().ready()
        assert texts == [" word" * 3]
