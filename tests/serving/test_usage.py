import subprocess
import sys

import pytest

from testbed.collector import Collector
from testbed.harness import Endpoint, worker_environment
from testbed.scripted_queue import COMMAND
from vllm_worker.serving.tracing import collector_in, trace_fields_in
from vllm_worker.serving.usage import Usage

PARENT = f"00-{'a' * 32}-{'b' * 16}-01"
URL, OWN_URL = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"


def test_the_tokens_of_several_users_in_one_job_are_kept_apart():
    usage = Usage()
    for user in ("ann", "bob", "ann"):
        usage.add("m", user, (3, 1))
    summary = usage.summary()
    assert (summary["model"], summary["user"], summary["input_tokens"]) == ("m", None, 9)
    assert [(p["user"], p["output_tokens"]) for p in summary["parts"]] == [("ann", 2), ("bob", 1)]

    for number in range(999):
        usage.add("m", str(number), (0, 1))
    parts = usage.summary()["parts"]
    assert (len(parts), sum(part["output_tokens"] for part in parts)) == (201, 1002)


@pytest.mark.parametrize(
    "fields", [{"a": [1]}, {"a": float("nan")}, dict.fromkeys(map(str, range(21)))]
)
def test_a_field_that_no_log_could_hold_is_refused(fields):
    with pytest.raises((TypeError, ValueError), match="field"):
        Usage().annotate(fields)


@pytest.mark.parametrize(
    ("variables", "collector"),
    [
        ({}, None),
        ({URL: "http://c:4318/"}, ("http://c:4318/v1/traces", "http/protobuf")),
        ({URL: "http://c:4317"}, ("http://c:4317", "grpc")),
        ({URL: "http://c", OWN_URL: "https://d/x"}, ("https://d/x", "http/protobuf")),
        ({URL: "http://c", "OTEL_SDK_DISABLED": "true"}, None),
    ],
)
def test_the_standard_variables_name_the_collector(variables, collector):
    assert collector_in(variables) == collector


def test_only_a_well_formed_trace_becomes_a_header():
    given = {"traceparent": PARENT, "tracestate": "a=1\r\nx: y"}
    assert trace_fields_in({"traceparent": PARENT + "\n"}, None, given) == {"traceparent": PARENT}


def test_a_collector_that_does_not_answer_holds_up_no_job():
    with (
        Collector(seconds_to_answer=3600) as collector,
        Endpoint(
            command=COMMAND, OTEL_EXPORTER_OTLP_TIMEOUT="3600", **collector.variables
        ) as endpoint,
    ):
        job = {
            "openai_route": "/v1/completions",
            "openai_input": {"prompt": "a", "traceparent": PARENT},
        }
        assert endpoint.runsync(job)["status"] == "COMPLETED"
        assert collector.wait_span(bool).trace == "a" * 32
        assert [endpoint.runsync(job)["status"] for _ in range(5)] == ["COMPLETED"] * 5


def test_with_no_collector_the_worker_imports_nothing_of_opentelemetry():
    code = (
        "import sys, vllm_worker.modes.launch, vllm_worker.serving.tracing as tracing;"
        "tracing.start({}); tracing.finish(); sys.exit('opentelemetry' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], env=worker_environment()).returncode == 0
