import pytest

from tests.jobs.support import HELLO, body_of, refusal

SCHEMA = {"type": "object"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"guided_json": SCHEMA}, {"json": SCHEMA}),
        ({"guided_regex": "[0-9]+"}, {"regex": "[0-9]+"}),
        ({"guided_choice": '["a", "b"]'}, {"choice": ["a", "b"]}),
        ({"guided_grammar": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
        ({"guided_decoding": {"json": SCHEMA, "regex": None, "backend": "x"}}, {"json": SCHEMA}),
        ({"guided_regex": "a", "guided_decoding_backend": "outlines"}, {"regex": "a"}),
        ({"extra_body": {"guided_regex": "a"}}, {"regex": "a"}),
        ({"guided_json": SCHEMA, "response_format": {"type": "json_object"}}, {"json": SCHEMA}),
    ],
)
def test_old_spellings_become_structured_outputs_in_every_shape(old, new):
    expected = {"messages": HELLO, "model": "served", "structured_outputs": new}
    assert body_of({"messages": HELLO, "sampling_params": old}) == expected
    assert body_of({"messages": HELLO, **old}) == expected
    assert body_of({"openai_input": {"messages": HELLO, **old}}) == expected


def test_a_schema_beside_the_format_type_is_moved_to_where_vllm_reads_it():
    body = body_of({"prompt": "a", "response_format": {"type": "json_object", "schema": SCHEMA}})
    assert body["response_format"]["type"] == "json_schema"
    assert body["response_format"]["json_schema"]["schema"] == SCHEMA


@pytest.mark.parametrize(
    ("route", "fields", "code"),
    [
        ("/v1/messages", {"guided_json": SCHEMA}, "unsupported_field"),
        ("/v1/messages", {"structured_outputs": {"regex": "a"}}, "unsupported_field"),
        ("/v1/responses", {"response_format": {"type": "json_object"}}, "unsupported_field"),
        ("/v1/completions", {"guided_jsn": SCHEMA}, "unknown_field"),
        ("/v1/completions", {"structured_output": {"regex": "a"}}, "unknown_field"),
        ("/v1/completions", {"guided_regex": "a", "guided_choice": ["b"]}, "invalid_request"),
        ("/v1/completions", {"guided_regex": "a", "use_beam_search": True}, "invalid_request"),
        (
            "/v1/completions",
            {"guided_regex": "a", "structured_outputs": {"regex": "b"}},
            "invalid_request",
        ),
    ],
)
def test_a_constraint_that_would_be_dropped_is_refused(route, fields, code):
    assert refusal({"route": route, "body": fields}).code == code
