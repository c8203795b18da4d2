import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from testbed.harness import Endpoint
from tests.support import free_port
from vllm_worker.client.expectations import Expectation
from vllm_worker.errors import WorkerError


def test_it_times_each_kind_of_job_and_shows_the_reply(run, endpoint, tmp_path):
    base, saved = endpoint.url.removesuffix("/local"), tmp_path / "run.json"
    done = run("check", "local", "--json", "--save", saved, RUNPOD_ENDPOINT_BASE_URL=base)
    report = json.loads(done.stdout)
    assert report["ok"], report
    assert report["startup"]["phases"]["import"] > 0
    figures = ("first_token_seconds", "tokens_per_second", "openai_seconds")
    assert min(report[name] for name in figures) > 0
    assert report["reply"].strip()
    assert report["loss"] < 4

    earlier = json.loads(saved.read_text())
    earlier["logprobs"] = [each - 0.25 for each in earlier["logprobs"]]
    saved.write_text(json.dumps(earlier))
    done = run("check", endpoint.url, "--compare", saved)
    assert (done.returncode, "differ by 0.250" in done.stdout) == (1, True), done.said


def test_a_model_of_noise_fails(run, small_worker):
    done = run("check", small_worker.url)
    assert (done.returncode, "no better than chance" in done.stdout) == (1, True), done.said


@pytest.mark.parametrize(
    ("line", "outcome", "is_met"),
    [
        ({"expect": "paris"}, {"choices": [{"message": {"content": "It is Paris."}}]}, True),
        ({"expect": "assistant"}, {"choices": [{"message": {"role": "assistant"}}]}, False),
        ({"expect": ["a", "z"]}, {"answer": "a b"}, False),
        ({"expect": {"label": "spam"}}, {"label": "spam", "score": 1}, True),
        ({"expect": {"label": "spam"}}, {"label": "ham"}, False),
        ({}, {"choices": [{"text": " "}]}, False),
        ({"error": "blocked"}, WorkerError("blocked", "No."), True),
        ({"error": "blocked"}, {"answer": "yes"}, False),
        ({}, WorkerError("blocked", "No."), False),
    ],
)
def test_a_reply_is_held_against_what_is_expected(line, outcome, is_met):
    assert (Expectation({}, **line).fault_in(outcome) is None) == is_met


def test_a_bad_file_is_named_before_any_job_is_sent(run, tmp_path):
    (file := tmp_path / "checks.jsonl").write_text('\n{"input": {}, "expected": "a"}')
    assert "line 2: Object contains unknown field" in run("check", "local", "--jobs", file).stdout
    assert "not a run that" in run("check", "local", "--save", file).stdout


def test_a_stuck_job_is_explained_by_the_workers_log(run, api):
    with Endpoint(command=None) as empty:
        urls, env = {"run": f"{empty.url}/run"}, {"DB_KEY": "hunter2"}
        api.endpoints.append({"id": "ep0", "name": "chat", "requestUrls": urls, "env": env})
        assert "started no worker" in run("check", "chat", "--timeout", "0.3").stdout
        api.workers, api.log = [{"id": "w1", "status": "UNHEALTHY"}], ["No module hunter2"]
        said = run("check", "chat", "--timeout", "0.3").stdout
        assert "exits at its start. The log of w1 ends:\n  No module ***" in said
        # One is across the cut of a long line, and the other would be printed with escapes.
        env |= {"LONG_KEY": "s3cr3t" * 10, "ODD_KEY": "pässw0rd"}
        api.log = [f"{'a' * 130} {env['LONG_KEY']} {'b' * 300}", "bad pässw0rd"]
        said = run("check", "chat", "--timeout", "0.3").stdout
        assert f"{'a' * 130} *** b" in said
        assert "\n  bad ***" in said
    api.endpoints[0]["workers"] = {"max": 0}
    assert "seven idle days" in run("check", "ep0").stdout
    assert "no endpoint with the name or id chta" in run("check", "chta").stdout


def test_a_cold_load_balancer_is_waited_for_and_an_empty_reply_fails(run, api):
    status = {"model": "m", "context_length": 99}
    status["startup"] = {"seconds": 1, "phases": {}, "cache": "miss"}
    cold = (400, {"error": "no workers available"})
    replies = [cold, cold, (200, status), (200, {"choices": [{"message": {"content": ""}}]})]

    class Balancer(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            code, body = replies.pop(0)
            self.send_response(code)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Balancer) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        urls = {"base": f"http://127.0.0.1:{server.server_port}"}
        api.endpoints.append(
            {"id": "e", "name": "lb", "type": "LOAD_BALANCER", "requestUrls": urls}
        )
        done = run("check", "lb")
        server.shutdown()
    assert (done.returncode, replies) == (1, [])
    assert "check_failed: The endpoint's reply is empty." in done.stdout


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
