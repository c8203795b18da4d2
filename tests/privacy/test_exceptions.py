"""Who reads an exception's text: of a handler, of vLLM, and of our own code."""

import logging
import warnings

import httpx
import pytest

import vllm_worker
from testbed.scripted_engine import runner_on, scripted_worker
from vllm_worker.engine.child_faults import Cause
from vllm_worker.engine.log_records import mask_record, withhold_in_warnings, withhold_jobs_text
from vllm_worker.modes import http_app
from vllm_worker.privacy.tracebacks import LOCAL_RUN, LOGS_REQUESTS, safe_text
from vllm_worker.serving import job_scope

pytestmark = pytest.mark.anyio

PROMPT, PASSWORD = "zebra crossing", "in no variable"
JOB = {"prompt": PROMPT, "max_tokens": 1}


@pytest.fixture(autouse=True)
def log(caplog):
    caplog.set_level(logging.INFO, "vllm_worker")


async def failure(handler):
    outputs = runner_on(scripted_worker(), handler).run_job({"id": "j", "input": JOB})
    with pytest.raises(vllm_worker.WorkerError) as raised:
        await anext(outputs)
    return raised.value


def searching(job):
    raise RuntimeError(f"no index for {job['input']['prompt']} with password {PASSWORD}")


async def test_the_caller_gets_the_type_and_the_log_gets_the_codes_own_words(caplog):
    error = await failure(searching)
    assert error.message.startswith("The handler raised RuntimeError at test_exceptions.py:")
    assert "RuntimeError: no index for <...> with password <...>" in caplog.text
    assert not any(text in error.to_json() + caplog.text for text in (PROMPT, PASSWORD))


async def test_a_local_run_shows_everything(monkeypatch, capsys):
    monkeypatch.setenv(LOCAL_RUN, "1")
    error = await failure(searching)
    assert PASSWORD in error.to_owners_dict()["message"]
    assert PASSWORD in capsys.readouterr().err
    assert PASSWORD not in error.to_json()


async def test_an_owner_who_logs_requests_gets_the_text_and_callers_still_do_not(
    monkeypatch, caplog
):
    monkeypatch.setenv(LOGS_REQUESTS, "1")
    assert PROMPT not in (await failure(searching)).to_json()
    assert PROMPT in caplog.text


@pytest.mark.parametrize(
    ("fail", "text"),
    [
        (lambda: {}["question"], "'question'"),
        (lambda: {}[PROMPT], "'<...>'"),
        (lambda: None.strip(), "'NoneType' object has no attribute 'strip'"),
        (lambda: open(f"/nonexistent/{PROMPT}"), "No such file or directory"),  # noqa: SIM115
        (lambda: int(PROMPT), "<...>'"),
    ],
)
def test_common_slips_stay_readable(fail, text):
    with pytest.raises((LookupError, AttributeError, OSError, ValueError)) as raised:
        fail()
    assert safe_text(raised.value) == text


def test_a_dying_engine_names_a_fault_of_the_gpu_and_quotes_no_job():
    memory = RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    assert Cause.of(memory, may_quote_jobs=True).text == str(memory)
    assert str(Cause.of(ValueError(PROMPT), may_quote_jobs=True)) == "ValueError: <...>"


@pytest.mark.parametrize("name", ["vllm.parser", "the_owners"])
def test_vllms_records_keep_their_wording_and_the_owners_are_left_alone(name, caplog):
    logger = logging.Logger(name)
    logger.addFilter(lambda record: withhold_jobs_text(record, in_engine=False) or True)
    logger.addHandler(caplog.handler)
    logger.warning("Cannot parse %s after %d tokens", PROMPT, 7)
    logger.warning(f"Skipping {PROMPT} for good")
    logger.error("It failed", exc_info=ValueError(PROMPT))
    if name == "the_owners":
        assert caplog.text.count(PROMPT) == 3
        return
    assert caplog.messages[:2] == ["Cannot parse <...> after 7 tokens", "Skipping <...> for good"]
    assert ("ValueError" in caplog.text, PROMPT in caplog.text) == (True, False)


def test_a_secret_is_masked_in_vllms_own_lines_and_tracebacks(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    error = ValueError(PASSWORD)
    record = logging.LogRecord(
        "vllm.a", 40, "", 1, "with %s", (PASSWORD,), (ValueError, error, None)
    )
    mask_record(record)
    assert logging.Formatter().format(record) == "with ***\nValueError: ***"


def test_a_warning_during_a_job_keeps_its_category_and_place(monkeypatch):
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    withhold_in_warnings(lambda: True)
    assert warnings.formatwarning(PROMPT, UserWarning, "a.py", 3) == "a.py:3: UserWarning: <...>\n"


def buggy(*_, **__):
    raise TypeError(PROMPT)


async def asking(job):
    return await vllm_worker.generate(job["input"])


@pytest.mark.parametrize("handler", [vllm_worker.handler, asking])
async def test_a_bug_of_ours_is_an_internal_error_under_any_handler(handler, monkeypatch, caplog):
    monkeypatch.setattr(job_scope, "parse_job", buggy)
    assert (await failure(handler)).code == "internal_error"
    assert ("in buggy" in caplog.text, PROMPT in caplog.text) == (True, False)


async def test_a_bug_of_ours_is_an_internal_error_over_http(monkeypatch, caplog):
    monkeypatch.setattr(http_app, "parse_http", buggy)
    transport = httpx.ASGITransport(http_app.HttpApp(scripted_worker()))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        reply = await client.post("/v1/completions", json=JOB)
    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "internal_error")
    assert ("in buggy" in caplog.text, PROMPT in caplog.text) == (True, False)
