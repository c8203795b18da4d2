"""A worker process with a script for an engine, paused as FlashBoot pauses it."""

import os
import signal
import sys
import time

from testbed.harness import ROOT, Endpoint, wait_for

_SHORT_LIMITS = f"""
import runpy
from vllm_worker.runpod_queue import loop, sender
loop._POLL_SECONDS = sender._POST_SECONDS = sender.PATIENCE_SECONDS = 1.5
runpy.run_path({str(ROOT / "testbed/scripted_worker.py")!r}, run_name="__main__")
"""
COMMAND = (sys.executable, "-c", _SHORT_LIMITS)


def test_a_job_handed_to_a_poll_that_outlasted_its_time_in_a_pause_runs():
    with Endpoint(command=COMMAND) as endpoint:
        endpoint.wait_ready()
        os.killpg(endpoint.worker.pid, signal.SIGSTOP)
        time.sleep(3)
        job_id = endpoint.run({"outputs": [1]})
        wait_for(lambda: endpoint.status(job_id)["status"] == "IN_PROGRESS")
        os.killpg(endpoint.worker.pid, signal.SIGCONT)
        assert endpoint.wait(job_id, 10)["output"] == [1]
        assert endpoint.local.queue.jobs[job_id].hand_outs == 1


def test_a_pause_during_a_post_uses_up_no_patience_and_repeats_no_chunk():
    with Endpoint(command=COMMAND) as endpoint:
        endpoint.wait_ready().set_latency(0.3)
        job_id = endpoint.run({"outputs": [1, 2]})
        wait_for(lambda: endpoint.local.worker_api.posts_in_flight)
        os.killpg(endpoint.worker.pid, signal.SIGSTOP)
        time.sleep(3)
        os.killpg(endpoint.worker.pid, signal.SIGCONT)
        assert list(endpoint.stream(job_id, 10)) == endpoint.status(job_id)["output"] == [1, 2]


def test_a_job_is_given_up_when_its_patience_has_run_out():
    with Endpoint(command=COMMAND) as endpoint:
        job_id = endpoint.wait_ready().run({"outputs": [1] * 1000, "pause": 0.01})
        endpoint.wait_streaming(job_id)
        endpoint.outage(600)
        endpoint.wait_log("could not report delivery_failed")
