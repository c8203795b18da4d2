"""`vllm-worker batch` runs a file to its end, whatever is killed on the way."""

import json
import os
import signal
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.collector import Collector
from testbed.harness import Endpoint, wait_for, worker_environment
from testbed.real_models import small_model
from testbed.scripted_queue import COMMAND as SCRIPTED
from tests.support import COMMAND
from vllm_worker.client import lines as module
from vllm_worker.client.lines import read_lines


@pytest.fixture(scope="module")
def scripted():
    with Endpoint(command=SCRIPTED, SLOW_SECONDS="30", REQUEST_TIMEOUT="1.5") as endpoint:
        yield endpoint.wait_ready()


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def row(name, **body):
    body = {"prompt": name, "max_tokens": 1, **body}
    return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body})


def results_in(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def test_results_keep_the_order_and_a_bad_row_fails_alone(run, scripted, files):
    source, target = files
    bad = ['{"prompt": ', '{"prompt": "a", "temprature": 1}', row("slow")]
    rows = [row("é"), "", *bad, '{"prompt": "plain"}', *(row(f"r{n}") for n in range(500))]
    source.write_text("\n".join(rows), "utf-16", newline="\r\n")
    done = run("batch", scripted.url, *files)
    first, unreadable, misspelt, slow, plain, *rest = results_in(target)
    assert (first["custom_id"], first["response"]["body"]["choices"][0]["text"]) == ("é", "é")
    assert unreadable["error"]["message"].startswith("Line 3: It is not valid JSON")
    assert (misspelt["error"]["code"], misspelt["error"]["line"]) == ("unknown_field", 4)
    assert (slow["custom_id"], slow["error"]["code"]) == ("slow", "request_timeout")
    assert plain["response"]["body"]["choices"][0]["tokens"] == ["plain"]
    texts = [each["response"]["body"]["choices"][0]["text"] for each in rest]
    assert texts == [f"r{n}" for n in range(500)]
    assert done.stdout == "505 of 505 rows are done; 3 failed. Tokens: 1,004 in, 502 out.\n"
    assert done.returncode == 3


def test_it_goes_on_from_its_own_output_and_from_no_other(run, scripted, files):
    source, target = files
    source.write_text("\n".join(row(f"r{n}") for n in range(9)))
    run("batch", scripted.url, *files)
    whole = target.read_bytes()
    for kept in (len(whole) // 2, whole.index(b"\n") + 4):
        target.write_bytes(whole[:kept])
        assert (run("batch", scripted.url, *files).returncode, target.read_bytes()) == (0, whole)

    source.write_text(source.read_text().replace("r5", "other"))
    assert "Line 6 of" in run("batch", scripted.url, *files).stderr
    assert target.read_bytes() == whole
    target.write_text("my notes")
    assert run("batch", scripted.url, *files).returncode == 1
    assert target.read_text() == "my notes"
    assert "Line 1 of" in run("batch", scripted.url, source, source).stderr


def test_an_endpoint_that_cannot_start_fails_no_row(run, files):
    files[0].write_text(row("a"))
    with Endpoint(MAX_MODEL_LEN="long") as broken:
        done = run("batch", broken.url, *files)
    assert (done.returncode, "MAX_MODEL_LEN" in done.stderr, files[1].read_text()) == (1, True, "")


def test_a_batch_job_echoes_ids_shows_progress_and_keeps_its_rows_at_a_timeout(scripted):
    job_id = scripted.run({"batch": [json.loads(row(name)) for name in ("a", "slow", "b")]})
    assert wait_for(lambda: scripted.status(job_id).get("output")) == {
        "done": 2,
        "failed": 0,
        "total": 3,
    }
    [output] = scripted.http.get(f"/status-sync/{job_id}").json()["output"]
    assert [each["custom_id"] for each in output["results"]] == ["a", "slow", "b"]
    assert (output["failed"], output["results"][1]["error"]["code"]) == (1, "request_timeout")


@pytest.mark.engine
def test_each_row_appears_once_whatever_is_killed(files):
    source, target = files
    names = [f"r{n}" for n in range(1200)]
    source.write_text(
        "\n".join(row(name, max_tokens=8, user=name, ignore_eos=True) for name in names)
    )
    target.touch()

    def after_more_rows():
        size = target.stat().st_size
        wait_for(lambda: target.stat().st_size > size, 180, "more results")

    with (
        Collector("grpc") as collector,
        Endpoint(restart=True, MODEL_NAME=small_model(), **collector.variables) as endpoint,
    ):
        command = [*COMMAND, "batch", endpoint.url, *files, "--jobs", "4"]
        queue = endpoint.local.queue

        def start():
            return subprocess.Popen(command, env=worker_environment())

        with start() as client:
            after_more_rows()
            client.send_signal(signal.SIGINT)
        assert client.returncode == 130
        assert not (queue.waiting or queue.running)
        with start() as client:
            after_more_rows()
            client.kill()
        engine = endpoint.worker_status()["engine_pids"][0]
        with start() as client:
            after_more_rows()
            os.kill(engine, signal.SIGKILL)
            wait_for(lambda: len(endpoint.workers) == 2, 60)
            endpoint.wait_ready()
            after_more_rows()
            os.kill(endpoint.worker.pid, signal.SIGKILL)
        assert (client.returncode, len(endpoint.workers)) == (0, 3)
        assert [each["custom_id"] for each in results_in(target)] == names
        collector.wait_span(lambda span: '"r1199"' in str(span.attributes).replace("'", '"'))
        assert sum(span.name == "start" for span in collector.spans) == 3


_TEXTS = st.text(st.characters(codec="utf-8"), max_size=8)


@given(
    values=st.lists(st.dictionaries(_TEXTS, _TEXTS, max_size=2), min_size=1, max_size=5),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"]),
    between=st.sampled_from(["\n", "\r\n", "\r", "\n \n\n"]),
)
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
def test_lines_read_the_same_however_they_were_saved(tmp_path_factory, values, encoding, between):
    file = tmp_path_factory.getbasetemp() / "any.jsonl"
    file.write_bytes(
        between.join(json.dumps(v, ensure_ascii=False) for v in values).encode(encoding)
    )
    assert [line.parse() for line in read_lines(file)] == values


def test_a_line_that_is_too_long_or_not_text_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "LONGEST_LINE", 20)
    (file := tmp_path / "in").write_bytes(b'"' + b"a" * 99 + b'"\n"caf\xe9"\n"fine"')
    long, latin, fine = read_lines(file)
    for line, complaint in ((long, "is over 20 bytes"), (latin, "save the file as UTF-8")):
        with pytest.raises(ValueError, match=complaint):
            line.parse()
    assert (fine.number, fine.parse()) == (3, "fine")
