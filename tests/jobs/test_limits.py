"""The limits that a job meets before it reaches the engine, each at its edge."""

import pytest

from testbed.heavy_jobs import ONE, as_text, history
from tests.jobs.support import context
from vllm_worker.errors import WorkerError
from vllm_worker.jobs import parse_job
from vllm_worker.jobs.json_text import read_json
from vllm_worker.settings import load_settings
from vllm_worker.vllm_facts.facts import load_facts

PROMPT = {"prompt": "a", **ONE}


def nested(levels, inner, key):
    for _ in range(levels - 1):
        inner = {key: inner}
    return inner


def parts(count):
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * count}]}


@pytest.mark.parametrize(
    ("make", "most", "variable"),
    [
        (lambda n: {"prompt": "a" * (n - 47)}, 32_000_000, "MAX_JOB_BYTES"),
        (lambda n: {"prompt": "a", "other": [""] * (n - 3)}, 500_000, "MAX_JOB_VALUES"),
        (lambda n: {"messages": history(n)}, 10_000, "MAX_JOB_MESSAGES"),
        (parts, 30_000, "MAX_JOB_MESSAGES"),
        (lambda n: PROMPT | {"n": n}, 256, "MAX_JOB_N"),
        (lambda n: {"prompt": ["a"] * n}, 4096, "MAX_JOB_SEQUENCES"),
        (
            lambda n: {"route": "/v1/embeddings", "body": {"input": ["a"] * n}},
            4096,
            "MAX_JOB_SEQUENCES",
        ),
        (lambda n: {"prompt": "a"} | dict.fromkeys(map(str, range(n - 1)), 1), 1000, None),
        (lambda n: PROMPT | {"stop": "a" * (n - 2)}, 64_000, None),
        (lambda n: PROMPT | {"other": nested(n - 1, {"a": 1}, "a")}, 100, None),
    ],
)
def test_the_workers_own_limits_at_their_edge_and_raised(make, most, variable):
    def read(size, **variables):
        own = context(limits=load_settings(variables, load_facts()).limits)
        return parse_job(read_json(as_text(make(size)).encode(), own), own)

    assert read(most).body
    with pytest.raises(WorkerError) as caught:
        read(most + 1)
    assert caught.value.code == "limit_exceeded"
    assert f"{most:,}" in caught.value.message
    if variable:
        assert variable in caught.value.message
        assert read(most + 1, **{variable: str(2 * most)}).body


def test_token_ids_count_by_the_list_and_commas_in_text_do_not_count():
    for job in ({"prompt": [[1] * 1000] * 2000}, {"prompt": '[{"a":1.5},' * 200_000}):
        assert parse_job(read_json(as_text(job).encode(), context()), context()).body
    long = as_text({"prompt": [1] * 600_000}).encode()
    assert read_json(long, context(context_length=1_000_000))
    with pytest.raises(WorkerError, match="in one list"):
        read_json(long, context())
