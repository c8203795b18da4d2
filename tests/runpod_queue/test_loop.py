"""The job loop and delivery, in this process, over the real SDK transport to a local endpoint."""

import asyncio
import json
import threading
from typing import Any

import pytest

from testbed.scripted_worker import ListAggregate, run_script
from tests.runpod_queue.rig import FOREVER, Rig, code_of, until
from vllm_worker.emulator import bodies, worker_api
from vllm_worker.emulator.queue import Job, Status
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.runpod_queue import Result, loop, sender

pytestmark = pytest.mark.anyio


async def test_outputs_reach_the_stream_and_the_result_unchanged(rig: Rig) -> None:
    outputs = ["é😀", {"a": None}, "lone \ud83d, then \\"]
    rig.start()
    job = await rig.finish({"outputs": outputs})
    assert job.unread_chunks == job.result["output"] == outputs


async def test_an_error_fails_the_job_after_its_earlier_outputs(rig: Rig) -> None:
    rig.start()
    job = await rig.finish({"outputs": ["a"], "fail": "scripted"})
    assert (code_of(job), job.unread_chunks) == ("scripted", ["a"])


async def test_errors_carry_no_secret(rig: Rig, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_token")
    rig.start()
    job = await rig.finish({"fail": "scripted", "say": "hf_not_a_real_token"})
    assert json.loads(job.result["error"])["message"] == "***"


@pytest.mark.parametrize("script", [{"outputs": 5}, {"outputs": [float("nan")]}])
async def test_a_bug_fails_only_its_job_and_shows_no_traceback(rig: Rig, script: Any) -> None:
    rig.start()
    job = await rig.finish(script)
    assert code_of(job) == "internal_error"
    assert "Traceback" not in job.result["error"]
    assert (await rig.finish({"outputs": [1]})).status is Status.COMPLETED


async def test_all_slots_are_used_and_no_more(rig: Rig) -> None:
    jobs = [rig.submit(FOREVER) for _ in range(5)]
    rig.start(concurrency=3)
    await until(lambda: rig.yielded > 30)
    assert rig.started == [job.id for job in jobs[:3]]
    rig.queue.cancel(jobs[0])
    await until(lambda: len(jobs[3].unread_chunks) > 5)
    assert jobs[4].status is Status.IN_QUEUE


async def test_cancel_during_a_post_closes_the_outputs(rig: Rig) -> None:
    rig.faults.latency = 600
    rig.start()
    job = rig.submit(FOREVER)
    await until(lambda: rig.faults.posts_in_flight)
    rig.queue.cancel(job)
    await until(lambda: rig.closed == [job.id] and not rig.faults.posts_in_flight)


async def test_timeout_between_posts_closes_only_that_job(rig: Rig) -> None:
    rig.start()
    other = rig.submit(FOREVER)
    await until(lambda: rig.started)
    job = rig.submit({"outputs": [1], "pause": 600}, timeout=0.2)
    await until(lambda: rig.closed)
    assert (rig.closed, job.results_received) == ([job.id], 0)
    assert other.status is Status.IN_PROGRESS


async def test_a_stop_that_overtakes_its_job_still_stops_it(rig: Rig) -> None:
    rig.start()
    rig.queue.stop_signals["w"].append("early")
    await until(lambda: not rig.queue.stop_signals)
    await asyncio.sleep(0.1)
    rig.queue.waiting.append(Job(FOREVER, 60, id="early"))
    later = await rig.finish({})
    assert rig.started == [later.id]


async def test_a_timed_out_job_runs_again_when_retried(rig: Rig) -> None:
    rig.start()
    job = rig.submit({"outputs": [1], "pause": 0.5}, timeout=0.1)
    await until(lambda: job.is_final and not rig.queue.stop_signals)
    await asyncio.sleep(0.1)
    job.execution_timeout = 60
    rig.queue.retry(job)
    await until(lambda: job.is_final)
    assert job.result == {"output": [1]}


async def test_stop_ends_intake_and_finishes_jobs_while_cancels_still_work(rig: Rig) -> None:
    task = rig.start()
    short, endless = rig.submit({"outputs": [1, 2, 3], "pause": 0.15}), rig.submit(FOREVER)
    await until(lambda: len(rig.started) == 2)
    rig.stop.set()
    await until(lambda: short.is_final)
    late = rig.submit({})
    rig.queue.cancel(endless)
    await until(task.done)
    assert short.result == {"output": [1, 2, 3]}
    assert (late.status, late.hand_outs, task.result()) == (Status.IN_QUEUE, 0, None)


async def test_abandon_bounds_a_drain(rig: Rig, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(loop, "ABANDON_SECONDS", 0.1)
    task = rig.start()
    job = rig.submit(FOREVER)
    await until(lambda: rig.started)
    rig.faults.start_outage(600)
    rig.stop.set()
    await asyncio.sleep(0.3)
    assert not task.done()
    rig.abandon.set()
    await until(task.done)
    assert rig.closed == [job.id]


@pytest.mark.parametrize("disconnect", [False, True])
async def test_an_outage_holds_one_chunk_and_loses_none(rig: Rig, disconnect: bool) -> None:
    rig.start()
    job = rig.submit({"outputs": list(range(50)), "pause": 0.005})
    await until(lambda: job.unread_chunks)
    rig.faults.start_outage(0.8, disconnect)
    await asyncio.sleep(0.5)
    assert rig.yielded <= len(job.unread_chunks) + 1
    await until(lambda: job.is_final)
    assert job.unread_chunks == job.result["output"] == list(range(50))
    assert (await rig.finish({})).status is Status.COMPLETED


async def test_a_result_waits_out_an_outage(rig: Rig) -> None:
    async def run_job(job: dict[str, Any]) -> Any:
        yield 1
        rig.faults.start_outage(0.5, disconnect=True)

    rig.start(run_job)
    assert (await rig.finish({})).result == {"output": [1]}


async def test_a_job_whose_chunk_was_given_up_is_not_completed(
    rig: Rig, monkeypatch: pytest.MonkeyPatch
) -> None:
    async def run_job(job: dict[str, Any]) -> Any:
        rig.faults.start_outage(600, disconnect=True)
        try:
            yield 1
        finally:
            rig.faults.start_outage(0)

    assert sender.PATIENCE_SECONDS == 300
    monkeypatch.setattr(sender, "PATIENCE_SECONDS", 0.1)
    rig.start(run_job)
    assert code_of(await rig.finish({})) == "delivery_failed"


async def test_a_whole_reply_too_big_for_a_chunk_arrives_as_the_result(rig: Rig) -> None:
    rig.start()
    job = await rig.finish({"size": 2 * bodies.CHUNK_LIMIT})
    assert len(job.result["output"][0]) == 2 * bodies.CHUNK_LIMIT


async def test_a_refused_chunk_ends_the_stream_and_the_result_has_it_all(rig: Rig) -> None:
    outputs = ["first", "x" * 2 * bodies.CHUNK_LIMIT, "after the hole"]
    rig.start(lambda _: run_script({"input": {"outputs": outputs}}))
    job = await rig.finish({})
    first, event = job.unread_chunks
    assert (job.result["output"], first) == (outputs, "first")
    assert event["failure"]["code"] == "result_refused"


async def test_a_refused_result_is_an_error_not_an_empty_success(rig: Rig) -> None:
    rig.start()
    assert code_of(await rig.finish({"size": bodies.RESULT_LIMIT + 1})) == "result_refused"


async def test_a_full_aggregate_reaches_stream_readers_as_an_event(rig: Rig) -> None:
    class Full(ListAggregate):
        def add(self, output: Any) -> None:
            if self.outputs():
                raise WorkerError("full", "Too much.", "Ask for less.", Blame.REQUEST)
            super().add(output)

    async def run_job(job: dict[str, Any]) -> Any:
        try:
            yield 1
            yield 2
        except WorkerError as error:
            yield f"event: {error.code}"
            raise

    rig.start(run_job, new_aggregate=Full)
    job = await rig.finish({})
    assert (code_of(job), job.unread_chunks) == ("full", [1, "event: full"])


async def test_pace_leaves_the_queue_to_other_workers(rig: Rig) -> None:
    first, second = rig.submit({}), rig.submit({})
    rig.start(concurrency=1, pace=600)
    await until(lambda: first.is_final)
    await asyncio.sleep(0.2)
    assert second.status is Status.IN_QUEUE


@pytest.mark.parametrize("poll_seconds", [0, 20])
async def test_idle_exit_waits_for_running_jobs(
    rig: Rig, monkeypatch: pytest.MonkeyPatch, poll_seconds: float
) -> None:
    monkeypatch.setattr(worker_api, "LONG_POLL_SECONDS", poll_seconds)
    job = rig.submit({"outputs": [1], "pause": 0.7})
    await until(rig.start(idle_exit=0.3).done)
    assert job.status is Status.COMPLETED


async def test_heartbeats_name_running_jobs_and_end_with_the_loop(
    rig: Rig, monkeypatch: pytest.MonkeyPatch
) -> None:
    beats: list[Any] = []
    monkeypatch.setenv("RUNPOD_PING_INTERVAL", "1000")
    monkeypatch.setattr(rig.queue, "heartbeat", lambda *beat: beats.append(beat))
    job = rig.submit(FOREVER)
    rig.start()
    await until(lambda: ("w", [job.id]) in beats)
    rig.queue.cancel(job)
    await until(lambda: beats[-1] == ("w", [""]))
    rig.stop.set()
    await until(lambda: all(thread.name != "runpod-heartbeat" for thread in threading.enumerate()))


async def test_a_result_that_asks_for_a_fresh_worker_ends_intake_first(
    rig: Rig, monkeypatch: pytest.MonkeyPatch
) -> None:
    async def run_job(job: dict[str, Any]) -> Any:
        yield Result("done", refresh_worker=True)

    posts, read = [], bodies.read_object

    async def record(request: Any, limit: int) -> Any:
        posts.append((request.query["isStream"], await read(request, limit)))
        rig.submit({})
        return posts[-1][1]

    monkeypatch.setattr(bodies, "read_object", record)
    rig.submit({})
    await until(rig.start(run_job).done)
    assert posts == [("false", {"output": "done", "stopPod": True})]
