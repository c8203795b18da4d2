import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.harness import Endpoint, error_of, native_text, wait_for
from testbed.real_models import linked_model
from testbed.reference import greedy_answer
from tests.support import TWO_RANKS, Process, free_port
from vllm_worker.errors import WorkerError
from vllm_worker.startup.cluster import Cluster
from vllm_worker.system.processes import NewProcesses

GPT2 = "distilbert/distilgpt2"  # its heads divide by two
JOB = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 16}


def node(rank, port, **variables):
    return {
        "NNODES": "2",
        "NODE_RANK": str(rank),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        **TWO_RANKS,
        **variables,
    }


def meet(*models):
    """Each node's error, or None."""
    port = free_port()

    def run(rank):
        cluster = Cluster({"nnodes": len(models), "node_rank": rank, "master_port": port})
        try:
            cluster.agree_on(*models[rank])
        except WorkerError as error:
            cluster.give_up(error)
            return error
        return None

    with ThreadPoolExecutor(len(models)) as pool:
        return list(pool.map(run, range(len(models))))


def test_nodes_with_one_model_at_one_path_agree():
    assert meet(*[("abc", "/models/m")] * 3) == [None] * 3


@pytest.mark.parametrize("other", [("xyz", "/models/m"), ("abc", "/elsewhere/m")])
def test_a_node_with_another_model_or_path_is_named_on_both(other):
    head, follower = meet(("abc", "/models/m"), other)
    assert head.code == "node_mismatch"
    assert f"node 1 [owner only: {socket.gethostname()}]" in head.message
    assert head.message in follower.message


@pytest.mark.engine
def test_a_node_that_lacks_files_is_named_in_the_jobs_error(tmp_path):
    port = free_port()
    whole = linked_model(tmp_path / "whole", GPT2)
    short = linked_model(tmp_path / "short", GPT2, without=["model.safetensors"])
    with (
        Endpoint(**node(0, port, MODEL_NAME=whole)) as head,
        Process(**node(1, port, MODEL_NAME=short)) as follower,
    ):
        for _ in range(2):  # the second comes after that node has exited
            error = error_of(head.runsync(JOB, timeout=120))
            assert error["code"] == "node_failed"
            assert "node 1" in error["message"]
            assert "model_incomplete" in error["message"]
        assert follower.wait() == 1


@pytest.mark.engine
def test_two_nodes_give_the_text_of_transformers_and_a_dead_node_is_named(tmp_path):
    expected = greedy_answer(linked_model(tmp_path, GPT2), JOB["prompt"], JOB["max_tokens"])["text"]
    port = free_port()
    with (
        Endpoint(**node(0, port, MODEL_NAME=GPT2)) as head,
        Process(**node(1, port, MODEL_NAME=GPT2)) as follower,
    ):
        assert native_text(head.wait_ready().runsync(JOB)["output"]) == expected != ""
        assert "takes no jobs" in follower.stderr

        job = head.run({**JOB, "max_tokens": 1000, "ignore_eos": True, "stream": True})
        head.wait_streaming(job)
        follower.popen.kill()
        error = error_of(head.wait(job))
        assert (error["code"], error["retryable"]) == ("node_lost", True)
        assert "node 1" in error["message"]
        assert head.wait_exit(10) == 1
        assert head.worker.orphans == []
        wait_for(lambda: not follower.survivors(), 30)


@pytest.mark.parametrize("faulty", [{}, {"MAX_CONCURRENCY": "many"}])
def test_a_rank_counts_wherever_the_number_of_nodes_is_set(faulty):
    variables = node(1, free_port(), NNODES=None, VLLM_EXTRA_ARGS="--nnodes 2", **faulty)
    with Process(MODEL_NAME="/no/such/model", VLLM_STARTUP_TIMEOUT="3", **variables) as follower:
        assert follower.wait() == 1
        assert follower.stdout == ""  # a head would have run the test job, and printed its end


def test_a_lost_node_ends_the_engines_processes_and_no_others():
    with subprocess.Popen(["sleep", "60"]) as lobby:
        cluster, processes = Cluster({"nnodes": 2}), NewProcesses()
        ours, theirs = socket.socketpair()
        cluster._peers[ours] = "node 1"
        with subprocess.Popen(["sleep", "60"]) as engine, ours, cluster.watching_nodes(processes):
            theirs.close()
            assert engine.wait(10) == -signal.SIGKILL
        assert lobby.poll() is None
        lobby.kill()
