"""Alice and Bob on one worker. tests/engine/test_shared_state.py lists what they share."""

import contextlib
import json

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from testbed.harness import error_of
from tests.features.support import output_of, streamed

BRIEF = {"temperature": 0, "max_output_tokens": 1}


def responding(**body):
    return {"route": "/v1/responses", "body": BRIEF | body}


def test_a_request_id_opens_no_conversation(endpoint):
    def next_turn(response_id):
        job = responding(input="Go on.", previous_response_id=response_id)
        job["body"]["enable_response_messages"] = True
        return json.dumps(output_of(endpoint, job)["input_messages"])

    alice = output_of(endpoint, responding(input="I am Alice.", request_id="resp_1"))
    assert '"request_id" is ignored' in alice["warnings"][0]
    for guess in ("resp_1", alice["id"]):
        bob = output_of(endpoint, responding(input="I am Bob.", request_id=guess))
        assert bob["id"] not in (guess, alice["id"])
    assert len(alice["id"].removeprefix("resp_")) >= 32
    for job in (
        {"route": "/v1/responses/resp_1"},
        responding(input="Go on.", previous_response_id="resp_1"),
    ):
        assert error_of(endpoint.runsync(job))["status"] == 404
    conversation = next_turn(alice["id"])
    assert ("Alice" in conversation, "Bob" in conversation) == (True, False)


def test_jobs_of_one_id_and_session_get_their_own_answers(endpoint):
    shared = {"request_id": "1", "session_id": "1", "user": "1", "cache_salt": "1"}
    jobs = {
        name: endpoint.run({"prompt": "I am", "guided_choice": [name], **shared})
        for name in ("Alice Adams", "Bob Brown")
    }
    for name, job in jobs.items():
        assert endpoint.wait(job)["output"][0]["choices"][0]["text"] == name


def counts(endpoint):
    """Every figure of vLLM's that is no time."""
    families = text_string_to_metric_families(output_of(endpoint, {"route": "/metrics"}))
    return {
        (sample.name, str(sample.labels)): sample.value
        for family in families
        for sample in family.samples
        if sample.name.startswith("vllm:") and "seconds" not in sample.name
    }


@pytest.mark.parametrize("stream", [False, True])
def test_no_count_tells_a_right_guess_of_a_prompt_from_a_wrong_one(small_worker, stream):
    def shown_for(pin):
        job = responding(input=f"{stream}, my PIN is {pin}." + " Keep it safe." * 40, stream=stream)
        before = counts(small_worker)
        if stream:
            last_event = "".join(streamed(small_worker, job)).rpartition("data: {")[2]
            usage = json.JSONDecoder().raw_decode("{" + last_event)[0]["response"]["usage"]
        else:
            usage = output_of(small_worker, job)["usage"]
        return usage, {
            key: value - before.get(key, 0) for key, value in counts(small_worker).items()
        }

    shown_for(1234)
    wrong = shown_for(5678)
    assert any(wrong[1].values())
    assert shown_for(1234) == wrong


def test_a_killed_grammar_trial_fails_nobody(endpoint):
    worker = psutil.Process(endpoint.worker.pid)
    lasting = set(worker.children())
    job = {"prompt": "a", "max_tokens": 1, "guided_regex": r"(\w{1,9} ){1,12}killed"}
    first, killed = endpoint.run(job), False
    while not (killed or endpoint.local.queue.jobs[first].is_final):
        for trial in set(worker.children()) - lasting:
            with contextlib.suppress(psutil.NoSuchProcess):
                trial.kill()
                killed = True
    assert killed
    assert endpoint.wait(first)["status"] == endpoint.runsync(job)["status"] == "COMPLETED"
