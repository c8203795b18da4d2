"""What errors, the log and `deploy` show of the owner's variables, folders and addresses."""

import json
import logging
from urllib.parse import quote

import pytest

from testbed.harness import Endpoint, error_of
from tests.support import GREEDY
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.privacy.plain_variables import is_plain
from vllm_worker.privacy.secrets import mask_secrets, shown
from vllm_worker.settings import load_settings
from vllm_worker.settings.limit_variables import LIMIT_VARIABLES
from vllm_worker.settings.model import OWN_VARIABLES
from vllm_worker.startup.assembly import _for_callers
from vllm_worker.store import parse_reference
from vllm_worker.system.logs import _Formatter
from vllm_worker.vllm_facts.facts import load_facts

SECRET = "c0rrect+h0rse+battery"
SIGNED = f"https://files.corp.example/a.tar?X-Amz-Signature={SECRET}"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PGPASSWORD", SECRET),
        ("SEARCH_KEY", f'"{SECRET}"'),
        ("ANY_NAME_AT_ALL", SECRET),
        ("SLACK_WEBHOOK", f"https://hooks.example/services/T0/{SECRET}"),
        ("DATABASE_URL", f"postgres://app:{quote(SECRET)}@db.internal/app"),
        ("HF_ENDPOINT", f"https://me:{SECRET}@mirror.example"),
        ("MODEL_LOADER_EXTRA_CONFIG", json.dumps({"anything": SECRET})),
        ("VLLM_EXTRA_ARGS", f"--dtype bfloat16 --additional-config.x={SECRET}"),
    ],
)
def test_a_secret_is_masked_whatever_its_variable_is_called(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    text = f"refused {value}, that is {SECRET} or {quote(SECRET)}"
    record = logging.makeLogRecord({"msg": text})
    error = WorkerError("mine", text, text)
    for said in (str(error), _Formatter(for_runpod=False).format(record), shown(name, value)):
        assert "h0rse" not in said
    assert error.message.startswith("refused ")


def test_what_explains_an_error_is_not_masked(monkeypatch, tmp_path):
    plain = {"MODEL_NAME": "acme/fine-tune", "MY_MODEL": "acme/fine-tune", "DTYPE": "bfloat16"}
    plain |= {"MAX_JOB_BYTES": "32000000", "DATA": str(tmp_path), "QUANTIZATION": "bitsandbytes"}
    for name, value in plain.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("UPSTREAM", "https://llm.example/v1/chat/completions")
    text = " ".join([*plain.values(), "/v1/chat/completions"])
    assert mask_secrets(text) == text
    assert shown("VLLM_EXTRA_ARGS", "--seed 3 --api-key k") == "--seed 3 --api-key ***"
    assert shown("AWS_SECRET_ACCESS_KEY", "/Kq3/x9") == shown("PIN", "1234") == "***"


def test_each_variable_of_ours_is_plain_but_for_the_credentials():
    names = {name for variable in OWN_VARIABLES.values() for name in variable.names.split()}
    masked = {name for name in names | set(LIMIT_VARIABLES) if not is_plain(name, "some text")}
    assert masked == {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "API_KEY", "VLLM_API_KEY"}


@pytest.mark.parametrize(
    "text",
    [
        "http://corp-minio:9000 did not deliver s3://corp-models/a (HTTP 500).",
        "HTTPConnectionPool(host='corp-minio', port=9000): refused",
        "cannot reach 10.77.0.3:29501, nor [fd77::3]:80",
        "no file in /cache/views/model/s3--corp-models--a-0123abcd/main",
    ],
)
def test_the_owner_reads_an_address_and_callers_do_not(monkeypatch, text):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://corp-minio:9000")
    hint = "See https://huggingface.co/acme/a, or give s3://bucket/prefix."
    error = WorkerError("bucket_unreachable", text, hint, Blame.HOST)
    assert text in str(error)
    assert not any(word in error.to_json() for word in ("corp", "77"))
    assert error.to_dict()["hint"] == hint


def test_a_callers_own_link_comes_back_whole():
    message = "https://10.0.0.1/a.png?size=2 cannot be read."
    assert WorkerError("media_unreadable", message).to_dict()["message"] == message


def test_folders_beside_a_missing_model_are_named_to_the_owner_alone(tmp_path):
    (tmp_path / "customer-a").mkdir()
    (tmp_path / "odd] customer-c").mkdir()
    with pytest.raises(WorkerError) as raised:
        parse_reference(str(tmp_path / "customer-b"))
    assert f"Did you mean {tmp_path}/customer-a?" in str(raised.value)
    told = raised.value.about("MODEL_NAME").to_json()
    assert f"{tmp_path}/customer-b does not exist" in told
    assert not any(name in told for name in ("customer-a", "customer-c"))


def test_a_start_up_fault_tells_callers_the_cause_and_nothing_private(tmp_path):
    (tmp_path / "customer-a").mkdir()
    with Endpoint(MODEL_NAME=str(tmp_path / "absent"), LORA_MODULES=f"a={SIGNED}") as endpoint:
        error, log = error_of(endpoint.runsync(GREEDY)), endpoint.log
    assert "is not an address that models can be fetched from" in error["message"]
    assert not any(word in str(error) for word in ("h0rse", "corp.example", "customer-a"))
    assert ("files.corp.example/a.tar?***" in log, "h0rse" in log) == (True, False)


def test_a_signed_url_is_not_taken_for_an_adapters_name_and_path():
    with pytest.raises(WorkerError, match="without a name") as raised:
        load_settings({"LORA_MODULES": SIGNED}, load_facts())
    assert "h0rse" not in str(raised.value)


def test_the_status_names_only_what_callers_know_by_that_name():
    rest = {"role": "model", "revision": "main", "commit": "c", "from_cache": True, "sources": {}}
    entries = [{"name": n, "path": "/s3--corp", **rest} for n in ("acme/a", "s3://corp/b")]
    told = _for_callers({"commit": "c", "models": entries}, ["acme/a"])
    assert told["models"] == [{"name": "acme/a", **rest}, {"name": "***", **rest}]
