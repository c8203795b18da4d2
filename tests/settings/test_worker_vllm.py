"""An endpoint keeps the variables that it had under worker-vllm.

tests/features/test_console_worker.py starts a worker with them.
"""

import pytest

from tests.settings.console import console_variables
from vllm_worker.settings import legacy

A, B = {"name": "a", "path": "org/a"}, {"name": "b", "path": "/my adapters/b"}


@pytest.mark.parametrize("empty", [("", "0"), ("None", "-1"), ("null", ""), ("auto", "auto")])
def test_the_consoles_defaults_load_and_turn_nothing_on(load, empty):
    variables = console_variables(*empty)
    del variables["OPENAI_SERVED_MODEL_NAME_OVERRIDE"]  # "auto" is a fair name
    settings = load(**variables)
    assert settings.model == "org/model"
    assert not any(value is True for value in settings.flags.values())
    assert not settings.flags.keys() & {"speculative_config", "quantization", "max_model_len"}
    assert (settings.flags["seed"], settings.flags["gpu_memory_utilization"]) == (0, 0.95)
    assert all(warning.startswith("Ignored: ") for warning in settings.warnings)


def test_each_old_variable_is_warned_of_once(load, facts):
    old = [name for name in legacy.IGNORED if name.lower() not in facts.flags]
    settings = load(**dict.fromkeys(old, "1"))
    listed = [n for w in settings.warnings for n in w[9:].partition(". ")[0].split(", ")]
    assert sorted(listed) == sorted(old)
    assert settings.flags == load().flags


@pytest.mark.parametrize(
    ("text", "adapters"),
    [
        ("a=org/a", [A]),
        ("a = https://huggingface.co/org/a", [A]),
        ("a=org/a,b=/my adapters/b", [A, B]),
        ("a=org/a b=/my adapters/b", [A, B]),
        ("'a=org/a' 'b=/my adapters/b'", [A, B]),
        ('{"name": "a", "path": "org/a", "base_model_name": null}', [A]),
        ('{"name": "a", "path": "org/a"} {"name": "b", "path": "/my adapters/b"}', [A, B]),
        ('[{"name": "a", "path": "org/a"}, "b=/my adapters/b"]', [A, B]),
        ("[{'name': 'a', 'path': 'org/a'}]", [A]),
        ('{"a": "org/a", "b": "/my adapters/b"}', [A, B]),
        ('[{"name":"a","path":"org/a","base_model_name":"m"}]', [{**A, "base_model_name": "m"}]),
    ],
)
def test_every_form_of_lora_modules_gives_the_same_adapters(load, text, adapters):
    flags = load(LORA_MODULES=text, ENABLE_LORA="false").flags
    assert (flags["lora_modules"], flags["enable_lora"]) == (adapters, True)


def test_adapters_can_come_from_a_file_or_extra_args(load, tmp_path):
    (tmp_path / "c.yaml").write_text("lora-modules:\n- a=org/a\n- {name: b, path: /my adapters/b}")
    assert load(VLLM_CONFIG_FILE=f"{tmp_path}/c.yaml").flags["lora_modules"] == [A, B]
    words = "--lora-modules a=org/a 'b=/my adapters/b'"
    assert load(VLLM_EXTRA_ARGS=words).flags["lora_modules"] == [A, B]


@pytest.mark.parametrize("text", ["[]", "{}", "None"])
def test_no_adapters_leave_lora_off(load, text):
    assert load(LORA_MODULES=text) == load()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("org/a", "name=path"),
        ('{"name": "a"}', "without a path"),
        ('{"name": "a", "pth": "x"}', "did you mean path?"),
        ("a=x,a=y", "two adapters a"),
        ("org/model=x", "the served model's own name"),
        ('[{"name": "a"', "not valid JSON"),
    ],
)
def test_bad_lora_modules_are_refused(refusal, text, expected):
    assert expected in refusal(LORA_MODULES=text)


@pytest.mark.parametrize(
    ("variables", "config"),
    [
        ({"SPECULATIVE_METHOD": "NGRAM"}, {"method": "ngram"}),
        ({"SPECULATIVE_MODEL": "[ngram]"}, {"method": "ngram"}),
        ({"NGRAM_PROMPT_LOOKUP_MAX": "4"}, {"method": "ngram", "prompt_lookup_max": 4}),
        (
            {"SPECULATIVE_MODEL": "hf.co/org/draft", "SPECULATIVE_MAX_MODEL_LEN": "512"},
            {"model": "org/draft", "max_model_len": 512},
        ),
        ({"SPEC_MODEL": "org/draft"}, {"model": "org/draft"}),
    ],
)
def test_old_speculative_variables_become_one_config(load, variables, config):
    settings = load(**variables, NUM_SPECULATIVE_TOKENS="3")
    assert settings.flags["speculative_config"] == {**config, "num_speculative_tokens": 3}
    assert "spec_model" not in settings.flags


def test_speculative_variables_that_do_nothing_say_so(load, refusal):
    settings = load(SPECULATIVE_CONFIG='{"method": "eagle"}', SPECULATIVE_METHOD="ngram")
    assert settings.flags["speculative_config"] == {"method": "eagle"}
    assert settings.warnings == ("Ignored: SPECULATIVE_METHOD. SPECULATIVE_CONFIG is set.",)
    assert "Set SPECULATIVE_METHOD" in load(NUM_SPECULATIVE_TOKENS="3").warnings[0]
    assert "NUM_SPECULATIVE_TOKENS" in refusal(SPECULATIVE_METHOD="ngram")


def test_renamed_variables_are_translated_and_yield_to_the_new_name(load):
    flags = load(TASK="Embed", VLLM_ATTENTION_BACKEND="FLASHINFER", CONVERT="classify").flags
    assert (flags["runner"], flags["convert"]) == ("pooling", "classify")
    assert flags["attention_backend"] == "FLASHINFER"
    assert load(LOAD_FORMAT="bitsandbytes").flags["quantization"] == "bitsandbytes"


def test_a_config_of_worker_vllms_own_loads(load, tmp_path):
    (config := tmp_path / "model.yaml").write_text("vllm-release: v0.22.1\nmax-model-len: 512\n")
    settings = load(VLLM_CONFIG_FILE=str(config))
    assert settings.flags["max_model_len"] == 512
    assert "vllm-release" in settings.warnings[0]
