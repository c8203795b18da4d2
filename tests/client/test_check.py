import json

from testbed.harness import Endpoint
from tests.support import free_port


def test_it_times_each_kind_of_job(run, small_worker):
    base = small_worker.url.removesuffix("/local")
    report = json.loads(run("check", "local", "--json", RUNPOD_ENDPOINT_BASE_URL=base).stdout)
    assert report["ok"], report
    assert report["startup"]["phases"]["import"] > 0
    assert (
        min(report[name] for name in ("first_token_seconds", "tokens_per_second", "openai_seconds"))
        > 0
    )


def test_a_start_up_fault_comes_with_its_hint(run):
    with Endpoint(MAX_MODEL_LEN="long") as broken:
        done = run("check", broken.url)
    assert done.returncode == 1
    assert all(words in done.stdout for words in ("invalid_settings", "MAX_MODEL_LEN", "Fix: "))


def test_a_job_that_no_worker_takes_is_cancelled(run):
    with Endpoint(command=None) as empty:
        assert "workers: none yet" in run("check", empty.url, "--timeout", "0.5").stdout
        assert [job.status for job in empty.local.queue.jobs.values()] == ["CANCELLED"]


def test_an_address_where_nothing_listens_is_named(run):
    assert "cannot be reached" in run("check", f"http://127.0.0.1:{free_port()}/v2/local").stdout
