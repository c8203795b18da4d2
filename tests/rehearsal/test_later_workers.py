"""Workers that share a volume start as the first one did, and warm."""

import re
import tarfile

import pytest

from testbed.harness import error_of
from testbed.rehearsal.stage import JOB, START_SECONDS, assert_serves
from testbed.released import released

# A share of the GPU in which the model's whole context does not fit.
TIGHT = {"GPU_MEMORY_UTILIZATION": "0.04"}
WARM = "Directly load AOT compilation"


def serve(stage, *, publishes, **variables):
    """A new container's whole life. Returns its log."""
    stage.clear_local_disk()
    with stage.endpoint(**variables) as endpoint:
        assert_serves(endpoint)
        if publishes:
            endpoint.wait_log("start-up cache published", 120)
        return endpoint.log


def context_of(log):
    return int(re.search(r"context length: (\d+) tokens", log)[1])


@pytest.mark.core
def test_the_second_worker_compiles_nothing_and_has_the_same_context(stage):
    variables = {"MODEL_NAME": stage.model("llama"), "TRITON_CACHE_DIR": None, **TIGHT}
    first = serve(stage, publishes=True, **variables)
    assert "MAX_NUM_SEQS is 66, for 30 jobs" in first
    assert "Graph capturing finished" in first
    assert "spawn" not in first
    assert [p for p in stage.files_at_home() if ".cache/vllm-worker/" not in str(p)] == []

    unrelated = {"NULL_GPU_RELEASE": "595.45.04", "MAX_JOB_SEQUENCES": "9000"}
    second = serve(stage, publishes=False, **unrelated, **variables)
    assert "start-up cache: hit" in second
    assert WARM in second
    assert context_of(first) <= context_of(second) < 131072


def test_the_context_in_our_own_hint_starts_on_every_worker(stage):
    variables = {"MODEL_NAME": stage.model("llama"), **TIGHT}
    with stage.endpoint(MAX_MODEL_LEN="131072", **variables) as endpoint:
        hint = error_of(endpoint.runsync(JOB, START_SECONDS))["hint"]
    variables["MAX_MODEL_LEN"] = re.search(r"MAX_MODEL_LEN=(\d+)", hint)[1]
    serve(stage, publishes=True, **variables)
    second = serve(stage, publishes=False, **variables)
    assert WARM in second
    assert "vLLM failed to start" not in second


def serve_as_released(stage, **variables):
    then = {"script": released("handler.py"), "PYTHONPATH": str(released("src"))}
    return serve(stage, publishes=True, **then, **variables)


def test_an_archive_of_the_released_commit_opens_and_its_plan_is_not_followed(stage):
    variables = {"MODEL_NAME": stage.model("llama"), "MAX_NUM_SEQS": "64", **TIGHT}
    first = serve_as_released(stage, **variables)
    [archive] = stage.volume.rglob("*.tar.gz")
    with tarfile.open(archive) as tar:
        assert any("startup_plan" in name for name in tar.getnames())
    second = serve(stage, publishes=False, **variables)
    assert "start-up cache: hit" in second
    assert WARM in second
    assert context_of(second) >= context_of(first)


def test_an_upgrade_to_todays_defaults_compiles_once_and_adds_to_the_archive(stage):
    variables = {"MODEL_NAME": stage.model("llama"), **TIGHT}
    serve_as_released(stage, **variables)
    assert "start-up cache: hit" in serve(stage, publishes=True, **variables)
    assert WARM in serve(stage, publishes=False, **variables)
    assert len(list(stage.volume.rglob("*.tar.gz*"))) == 1


@pytest.mark.parametrize(
    ("model", "variables"),
    [
        ("llama", {"MAX_CONCURRENCY": "1000", "GPU_MEMORY_UTILIZATION": "0.025"}),
        ("qwen3next", {"MAX_CONCURRENCY": "300", **TIGHT}),
    ],
)
def test_a_later_worker_starts_warm_on_the_step_that_worked(stage, model, variables):
    variables = {"MODEL_NAME": stage.model(model), **variables}
    first = serve(stage, publishes=True, **variables)
    assert first.count("vLLM failed to start") == 1
    second = serve(stage, publishes=False, **variables)
    assert re.search("this start uses .*", first)[0] in second
    assert "vLLM failed to start" not in second
    assert WARM in second
    assert not list(stage.volume.rglob("*.bad"))
