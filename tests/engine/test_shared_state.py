"""All state that outlives a job, who can reach it, and by which of vLLM's fields.

`make check-vllm` runs this file on other releases, so a key that one adds must be judged here.
"""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from pydantic import TypeAdapter

from testbed.harness import ROOT
from vllm_worker.jobs.routes import INFERENCE_ROUTES

MINTED = "whoever was given its id, which the worker draws at random"
NAMED = "whoever knows its name, which the owner chose and no route lists"
CONTENT = "whoever sends the same content, and gets what he would have got without it"
OWN_JOB = "only the job that made it"
EVERYONE = "every caller, as totals that name nobody"
NOBODY = "no caller"


class State(NamedTuple):
    reached_by: str
    keys: str  # fields, parameters and headers, with spaces between
    tests: str


STATE = {
    "stored responses, their conversations and their tool sessions": State(
        MINTED,
        "previous_response_id response_id store",
        "test_a_request_id_opens_no_conversation",
    ),
    "running requests, by name": State(
        OWN_JOB,
        "request_id x-request-id",
        "test_a_request_aborts_only_its_own test_jobs_of_one_id_and_session_get_their_own_answers",
    ),
    "sessions, which only label the cache events that the owner may publish": State(
        NOBODY,
        "session_id x-session-id",
        "test_jobs_of_one_id_and_session_get_their_own_answers",
    ),
    "the prefix cache, which a salt can only narrow": State(
        CONTENT,
        "cache_salt",
        "test_no_count_tells_a_right_guess_of_a_prompt_from_a_wrong_one",
    ),
    "processed media, and what the encoder made of them": State(
        CONTENT,
        "uuid",
        "test_a_uuid_opens_no_picture_of_another_caller"
        " test_a_refused_job_does_not_spoil_its_picture"
        " test_a_replaced_adapter_does_not_get_the_pictures_of_the_old_one",
    ),
    "blocks of the KV and encoder caches, by address": State(
        NOBODY,
        "kv_transfer_params ec_transfer_params vllm_xargs",
        "test_transfer_parameters_are_refused_in_every_shape",
    ),
    "cookies that a media host sets": State(OWN_JOB, "", "test_a_cookie_ends_with_its_fetch"),
    "adapters from LORA_SOURCES": State(
        NAMED,
        "model",
        "test_no_list_names_an_adapter_from_the_sources"
        " test_an_adapter_called_text_does_not_answer_other_callers",
    ),
    "an adapter's template, and the process that renders it": State(
        NAMED,
        "model",
        "test_a_chat_that_overruns_a_template_does_not_spoil_it"
        " test_a_killed_sandbox_is_not_blamed_on_the_template",
    ),
    "what trials have shown of a template": State(
        CONTENT, "", "test_one_jobs_variables_decide_nothing_for_the_next"
    ),
    "constraints that passed their trial, and their compiled grammars": State(
        CONTENT, "", "test_a_pass_is_remembered_and_a_refusal_only_for_its_job"
    ),
    "constraints that failed their trial": State(
        OWN_JOB,
        "",
        "test_a_pass_is_remembered_and_a_refusal_only_for_its_job"
        " test_a_killed_grammar_trial_fails_nobody",
    ),
    "metrics and the load": State(
        EVERYONE,
        "",
        "test_no_list_names_an_adapter_from_the_sources"
        " test_no_count_tells_a_right_guess_of_a_prompt_from_a_wrong_one",
    ),
}

# They look like keys, and open nothing.
NO_KEYS = {
    "tokens of the vocabulary": (
        "allowed_token_ids label_token_ids logprob_token_ids stop_token_ids return_token_ids"
        " return_tokens_as_token_ids token"
    ),
    "they tie together parts of the same request": (
        "id call_id tool_call_id tool_use_id approval_request_id caller_id namespace"
    ),
    "OpenAI's and Anthropic's, for services and stores that vLLM does not have": (
        "user user_location metadata prompt_cache_key prompt_cache_breakpoint file_id file_ids"
        " vector_store_ids container container_id connector_id skill_id tunnel_id video_id key keys"
        " fingerprint signature reference prompt_cache_options prompt_cache_retention"
        " comparison_response_id"
    ),
    "they are the content itself": "previous_input_messages",
    "headers that choose a format, a rank or a place in the queue, or hold the owner's key": (
        "content-type authorization x-data-parallel-rank x-vllm-priority"
        " endpoint-load-metrics-format"
    ),
}

KEY_LIKE = re.compile(
    r"(^|_)(u?u?ids?|keys?|salt|hash(es)?|digest|fingerprint|signature|handle|token|ref(erence)?"
    r"|cached?|kv|transfer|session|conversation|thread|previous|resume|store|container|namespace"
    r"|tenant|user|metadata|model|lora|adapter|xargs)($|_(?!budget|offsets|strs))"
)


def judged():
    lists = [*(state.keys for state in STATE.values()), *NO_KEYS.values()]
    return {key for keys in lists for key in keys.split()}


def names_in(schema):
    for shape in (schema, *schema.get("$defs", {}).values()):
        yield from shape.get("properties", ())


@pytest.fixture(scope="module")
def fields():
    """Of every route that is open to callers, at any depth."""
    from vllm.entrypoints.launchers.app import build_app

    from vllm_worker.engine.async_engine import parse_arguments

    tasks = ("generate", "transcription", "embed", "classify")
    embedder = SimpleNamespace(get_pooling_task=lambda tasks: "embed", enable_sleep_mode=False)
    found = set()
    for route in build_app(parse_arguments([]), tasks, embedder).routes:
        path = getattr(route, "path", "")
        if path in INFERENCE_ROUTES or path.startswith("/v1/responses/{"):
            takes = route.dependant
            found |= {p.name for p in (*takes.path_params, *takes.query_params)}
            for body in takes.body_params:
                found |= set(names_in(TypeAdapter(body.field_info.annotation).json_schema()))
    return found


def test_every_field_that_looks_like_a_key_has_been_judged(fields):
    key_like = set(filter(KEY_LIKE.search, fields))
    assert key_like >= {"uuid", "request_id", "response_id", "cache_salt", "kv_transfer_params"}
    assert key_like - judged() == set()


def test_every_header_that_vllm_reads_has_been_judged():
    import vllm

    read = re.compile(r'(?:headers\.get\(\s*|_HEADER(?:_LABEL)? = )"([\w-]+)"')
    sources = (Path(vllm.__file__).parent / "entrypoints").rglob("*.py")
    headers = {name.lower() for path in sources for name in read.findall(path.read_text())}
    assert "x-request-id" in headers
    assert headers - judged() == set()


def test_each_piece_of_state_has_its_tests():
    text = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = {name for state in STATE.values() for name in state.tests.split()}
    assert named - set(re.findall(r"def (test_\w+)", text)) == set()
