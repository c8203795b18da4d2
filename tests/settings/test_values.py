import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_worker.errors import WorkerError
from vllm_worker.settings import legacy, log_settings, names, to_argv
from vllm_worker.settings.model import OWN_VARIABLES
from vllm_worker.settings.values import BadValue, parse_json


@pytest.mark.parametrize(
    ("variable", "text", "expected"),
    [
        ("MAX_MODEL_LEN", ' "8192" ', 8192),
        ("MAX_MODEL_LEN", "8192.0", 8192),
        ("MAX_MODEL_LEN", "32K", 32768),
        ("MAX_MODEL_LEN", "25.6k", 25600),
        ("MAX_MODEL_LEN", "\u201c4096\u201d\r", 4096),
        ("SEED", "0", 0),
        ("KV_CACHE_MEMORY_BYTES", "12345678901234567891", 12345678901234567891),
        ("CPU_OFFLOAD_GB", "0", 0),
        ("MAX_LOGPROBS", "-1", -1),
        ("MAX_LOG_LEN", "0", 0),
        ("DATA_PARALLEL_RANK", "0", 0),
        ("GPU_MEMORY_UTILIZATION", ".9", 0.9),
        ("ENFORCE_EAGER", "TRUE", True),
        ("ENFORCE_EAGER", "'Off'", False),
        ("DTYPE", "BFloat16", "bfloat16"),
        ("QUANTIZATION", "AWQ", "awq"),
        ("QUANTIZATION", "from_a_plugin", "from_a_plugin"),
        ("TOOL_CALL_PARSER", "Llama3-JSON", "llama3_json"),
        ("CONVERT", "none", "none"),
        ("REVISION", "0", "0"),
        ("SERVED_MODEL_NAME", "My Model, other", ["My Model", "other"]),
        ("SERVED_MODEL_NAME", "auto", ["auto"]),
        ("ALLOWED_MEDIA_DOMAINS", "a.example b.example", ["a.example", "b.example"]),
        ("ALLOWED_MEDIA_DOMAINS", '"a.example", "b.example"', ["a.example", "b.example"]),
        ("IGNORE_PATTERNS", "['*.bin', 'x y']", ["*.bin", "x y"]),
        ("CUDAGRAPH_CAPTURE_SIZES", "[1, 2,4]", [1, 2, 4]),
        ("ALLOWED_ORIGINS", "*", ["*"]),
        ("LIMIT_MM_PER_PROMPT", "image=1, video=0", {"image": 1, "video": 0}),
        ("LIMIT_MM_PER_PROMPT", "'{\"image\": 2}'", {"image": 2}),
        ("HF_OVERRIDES", "{'a': True}", {"a": True}),
        ("HF_OVERRIDES", '"{\\"a\\": 1}"', {"a": 1}),
        ("ADDITIONAL_CONFIG", '{"size": 80m, "name": "7k"}', {"size": 80_000_000, "name": "7k"}),
    ],
)
def test_values_are_read_as_they_were_meant(load, variable, text, expected):
    value = load(**{variable: text}).flags[variable.lower()]
    assert value == expected
    assert isinstance(value, bool) == isinstance(expected, bool)


@pytest.mark.parametrize("junk", ["", "  ", '""', "None", "NULL", "auto", "0", "-1", "0.0"])
@pytest.mark.parametrize(
    "variable",
    [
        "MAX_MODEL_LEN",
        "MAX_NUM_BATCHED_TOKENS",
        "NUM_GPU_BLOCKS_OVERRIDE",
        "MAX_CPU_LORAS",
        "MAX_LORA_RANK",
        "TENSOR_PARALLEL_SIZE",
        "GPU_MEMORY_UTILIZATION",
        "MAX_CONCURRENCY",
        "REQUEST_TIMEOUT",
        "NUM_SPECULATIVE_TOKENS",
    ],
)
def test_an_empty_number_field_changes_nothing(load, variable, junk):
    assert load(**{variable: junk}) == load()


@pytest.mark.parametrize(
    ("variable", "text", "expected"),
    [
        ("MAX_MODEL_LEN", "8,192", "a whole number"),
        ("MAX_NUM_SEQS", "1.5", "a whole number, at least 1"),
        ("GPU_MEMORY_UTILIZATION", "95", "a number, above 0 and at most 1"),
        ("GPU_MEMORY_UTILIZATION", "nan", "a number"),
        ("ENFORCE_EAGER", "maybe", "true or false"),
        ("DTYPE", "bflaot16", "did you mean bfloat16?"),
        ("MAX_LORA_RANK", "17", "one of 1, 8, 16"),
        ("TOOL_CALL_PARSER", "hermez", "did you mean hermes?"),
        ("HF_OVERRIDES", '{"a": ', "not valid JSON"),
        ("HF_OVERRIDES", "words", "a JSON object"),
        ("SPECULATIVE_CONFIG", '{"metod": "ngram"}', "did you mean method?"),
        ("LIMIT_MM_PER_PROMPT", "image", "image=1,video=0"),
        ("SERVED_MODEL_NAME", "a,--trust-remote-code", "starts with '-'"),
        ("MAX_CONCURRENCY", "-5", "at least 1"),
        ("NATIVE_STREAM_FORMAT", "json", "one of tokens, sse"),
        ("ENABLE_LOG_OUTPUTS", "true", "ENABLE_LOG_REQUESTS"),
    ],
)
def test_a_bad_value_names_its_variable_and_what_it_accepts(refusal, variable, text, expected):
    message = refusal(**{variable: text})
    assert message.startswith(variable)
    assert expected in message


def test_all_faults_come_in_one_error(refusal):
    message = refusal(DTYPE="x", MAX_CONCURRENCY="x", VLLM_EXTRA_ARGS="--x", LORA_MODULES="x")
    assert len(message.splitlines()) == 4


def test_a_parser_from_a_plugin_may_have_any_name(load):
    flags = load(TOOL_CALL_PARSER="mine", TOOL_PARSER_PLUGIN="/plugin.py").flags
    assert flags["tool_call_parser"] == "mine"


_PIECES = [
    *" \"'{}[],:=-./\\\n\0\udcff\u00b2\u0663",
    *("0", "1", "-1", "1e999", "9" * 5000, "4k", "auto", "None", "true", "name", "path", '"a"'),
    *("--", "-O", "-cc", "--lora-modules", "--model", "--config", "--no-enforce-eager", "+"),
    *("https://huggingface.co/", "{{ messages", "}}", "{%", "%}", "~", '{"model": 1}'),
]


@settings(derandomize=True, deadline=None, max_examples=600, database=None)
@given(data=st.data())
def test_any_text_is_read_or_refused_but_never_crashes(load, facts, data):
    own = [variable.names.split()[0] for variable in OWN_VARIABLES.values()]
    special = ["VLLM_EXTRA_ARGS", "VLLM_CONFIG_FILE", "LORA_MODULES", "SPECULATIVE_CONFIG"]
    groups = [own, special, [*names.ALIASES, *legacy.TRANSLATED], [*names.flag_variables(facts)]]
    variable = st.one_of([st.sampled_from(group) for group in groups])
    text = st.lists(st.sampled_from(_PIECES), max_size=7).map("".join)
    variables = data.draw(st.dictionaries(variable, text, min_size=1, max_size=2))
    try:
        loaded = load(**variables)
    except WorkerError as error:
        assert error.code == "invalid_settings"
    else:
        log_settings(loaded)
        assert to_argv(loaded.flags, facts)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ('{"a": true,}', {"a": True}),
        ('{"a": 80m, "u": "s3://b#80m", // note\n}', {"a": 80_000_000, "u": "s3://b#80m"}),
        ("{'u': 'http://h/#x', 'b': None}", {"u": "http://h/#x", "b": None}),
        (r"{\"u\": \"http://h\"}", {"u": "http://h"}),
    ],
)
def test_a_setting_takes_the_slips_that_a_json_file_does(text, meant):
    assert parse_json(text) == meant


@pytest.mark.parametrize("text", ["1//2", '{"a": tru}', '{"a": [1, 2', '{"a": 1} x'])
def test_damaged_json_is_not_guessed_at(text):
    with pytest.raises(BadValue):
        parse_json(text)
