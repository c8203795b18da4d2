import pytest

from vllm_worker.system.text import decode_text

CONFIG = """\
# caf\u00e9
model: org/from-file
max-model-len: 8192
enable_prefix_caching: false
revision: 1.10
served-model-name: [one, two]
tokenizer:
speculative-config:
  method: ngram
  num_speculative_tokens: 3
"""
FLAGS = {
    "max_model_len": 8192,
    "enable_prefix_caching": False,
    "revision": "1.10",
    "served_model_name": ["one", "two"],
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "file.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_config_file_reads_the_same_however_it_was_saved(load, saved, encoding, newline):
    data = CONFIG.replace("\n", newline).encode(encoding)
    assert decode_text(data) == CONFIG
    settings = load(MODEL_NAME="", VLLM_CONFIG_FILE=saved(data), RUNPOD_ENDPOINT_ID="abc")
    assert (settings.model, settings.flags) == ("org/from-file", FLAGS)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("seed: 1\n# caf\u00e9".encode("cp1252"), "line 2 is not valid UTF-8"),
        ("seed: 1\n\tdtype: half", "not valid YAML: line 2"),
        ("seed:\xa01\ndtype: half", "replace its no-break spaces"),
        ("speculative-config: {method: [ngram]}", "method in speculative-config"),
        ("- seed", "must hold lines"),
        ("max-model-length: 5", "did you mean --max-model-len?"),
        ("dtype: [half]", "must be one of"),
        ("hf-overrides: {day: 2024-01-01}", "must be a JSON object"),
        ("hf-overrides: !!python/name:os.getcwd", "not valid YAML"),
        ("hf-overrides: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("config: other.yaml", "cannot name another"),
        ("task: embed", "use RUNNER and CONVERT"),
        ("seed: 1\nseed: 2", "sets seed twice"),
    ],
)
def test_a_bad_config_file_is_named_with_the_cause(refusal, saved, content, expected):
    message = refusal(VLLM_CONFIG_FILE=saved(content))
    assert expected in message
    assert "file.yaml" in message


def test_the_speculative_method_is_read_in_any_letter_case(load, saved):
    flags = load(VLLM_CONFIG_FILE=saved(CONFIG.replace("ngram", "NGram"))).flags
    assert flags["speculative_config"] == FLAGS["speculative_config"]


def test_a_missing_config_file_is_a_fault(refusal):
    assert "No such file" in refusal(VLLM_CONFIG_FILE="/nonexistent/vllm.yaml")


def test_the_file_is_below_the_environment_and_extra_args_above_it(load, saved):
    settings = load(
        VLLM_CONFIG_FILE=saved(CONFIG + "seed: 1\ndtype: half"),
        MAX_MODEL_LEN="0",
        SEED="2",
        DTYPE="float32",
        VLLM_EXTRA_ARGS="--dtype bfloat16",
    )
    flags = settings.flags
    assert (flags["max_model_len"], flags["seed"], flags["dtype"]) == (8192, 2, "bfloat16")
    assert settings.model == "org/model"


def test_a_config_file_named_in_extra_args_stays_below_the_environment(load, saved):
    flags = load(VLLM_EXTRA_ARGS=f"--config {saved(CONFIG)}", MAX_MODEL_LEN="64").flags
    assert flags == {**FLAGS, "max_model_len": 64}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("-tp 2 --seed=0", {"tensor_parallel_size": 2, "seed": 0}),
        ("'--max_logprobs -1'", {"max_logprobs": -1}),
        ("--no-enforce-eager \\\r\n --enable-lora", {"enforce_eager": False, "enable_lora": True}),
        ("--enforce-eager False", {"enforce_eager": False}),
        ("""--hf-overrides '{"a": "$HOME; b"}'""", {"hf_overrides": {"a": "$HOME; b"}}),
        (
            "--hf-overrides.a.b 1k --hf-overrides.a.c=x --hf-overrides.d+ p,q",
            {"hf_overrides": {"a": {"b": 1000, "c": "x"}, "d": ["p", "q"]}},
        ),
        ("--middleware a.b --middleware c.d", {"middleware": ["a.b", "c.d"]}),
        ("--ignore-patterns a b -O3", {"ignore_patterns": ["a", "b"], "optimization_level": "3"}),
    ],
)
def test_extra_args_are_read_as_vllm_reads_them(load, words, expected):
    assert load(VLLM_EXTRA_ARGS=words).flags == {**load().flags, **expected}


def test_a_pasted_serve_command_works_and_its_listener_flags_are_warned_of(load):
    settings = load(VLLM_EXTRA_ARGS="vllm serve a/b --host 0.0.0.0 --port 8000 --swap-space 4")
    assert (settings.model, settings.flags) == ("a/b", {"served_model_name": ["a/b"]})
    assert [w.split()[0] for w in settings.warnings] == ["--host", "--port", "--swap-space"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--seed", "needs a value"),
        ("--hf-overrides {'a': 1}", "put it in quotes"),
        ("--seed 'open", "no closing quotation"),
        ("--enforce-eagre", "did you mean --enforce-eager?"),
        ("--seed.a 1", "not a JSON object"),
        ("--config", "needs a value"),
        ("max-model-len 4096", "must start with an option"),
    ],
)
def test_bad_extra_args_are_refused(refusal, words, expected):
    assert expected in refusal(VLLM_EXTRA_ARGS=words)


TEMPLATE = """{% for m in messages %}{% if not m.content %}{% continue %}{% endif %}
{% generation %}{{ m.content | tojson }}{% endgeneration %}{% endfor %}"""


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_chat_template_is_the_same_as_text_or_as_any_file(load, saved, encoding):
    for value in (TEMPLATE, saved(TEMPLATE.replace("\n", "\r\n").encode(encoding))):
        assert load(CUSTOM_CHAT_TEMPLATE=value).flags["chat_template"] == TEMPLATE


def test_a_template_that_vllm_ships_may_be_named(load, facts):
    name = min(facts.chat_templates)
    assert load(CHAT_TEMPLATE=name).flags["chat_template"] == name


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages }}\n{% for m in messages %}", "line 2: Unexpected end of template"),
        ("{{ messages | nofilter }}", "No filter named 'nofilter'"),
        ("{{ prompt }}", "never uses `messages`"),
    ],
)
def test_a_broken_chat_template_is_refused_at_start(refusal, saved, template, expected):
    for value in (template, saved(template)):
        message = refusal(CUSTOM_CHAT_TEMPLATE=value)
        assert message.startswith("CUSTOM_CHAT_TEMPLATE")
        assert expected in message


def test_a_missing_template_file_is_not_taken_for_a_template(refusal):
    assert "nor a file that exists" in refusal(CUSTOM_CHAT_TEMPLATE="/nonexistent/chat.jinja")
