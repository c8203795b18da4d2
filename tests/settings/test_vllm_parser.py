"""The words from `to_argv` mean to vLLM's real parser what the variables meant."""

import dataclasses
import json

import pytest

from tests.settings.console import console_variables
from vllm_worker.engine.describe import make_parser
from vllm_worker.settings import legacy, names, to_argv
from vllm_worker.settings.values import convert
from vllm_worker.vllm_facts.facts import Flag


@pytest.fixture(scope="module")
def parser():
    return make_parser()


def sample(flag: Flag) -> str:
    if flag.kind == "bool":
        return str(not flag.default)
    if flag.choices:
        return [choice for choice in flag.choices if choice != "auto"][-1]
    if flag.kind == "float":
        return "0.5" if (flag.minimum or 0) < 0.5 else str(flag.minimum)
    if flag.kind == "int":
        return str(int(flag.maximum or (flag.minimum or 0) + 3))
    return "some.text=1"


def test_every_flag_but_the_listeners_has_a_variable(parser, facts):
    variables = {*names.flag_variables(facts), *names.opposite_variables(facts), *legacy.IGNORED}
    left_out = {
        action.dest
        for option, action in parser._option_string_actions.items()
        if option.startswith("--") and not option.startswith("--no-")
        if option[2:].replace("-", "_").upper() not in variables
    }
    others = {name for name in left_out if not names.is_listener_flag(name)}
    assert others == {"help", "config", "model", "hf_token"}
    assert {"host", "port", "api_key", "ssl_keyfile", "uvicorn_log_level"} <= left_out


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("value", [True, False])
def test_every_switch_can_be_turned_on_and_off(parser, facts, load, value):
    switches = {n: value for n, flag in facts.flags.items() if flag.kind == "bool"}
    args = parser.parse_args(to_argv(switches, facts))
    assert {name: getattr(args, name) for name in switches} == switches
    for variable, name in names.opposite_variables(facts).items():
        if name not in ("enable_auto_tool_choice", "enable_log_outputs"):  # these need others
            assert load(**{variable: str(value)}).flags[name] is not value


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_every_plain_flag_arrives_with_its_value(parser, facts):
    plain = [
        facts.flags[name]
        for name in set(names.flag_variables(facts).values()) - {"lora_modules", "device_ids"}
        if not facts.flags[name].kind.startswith("json")
    ]
    flags = {flag.name: convert(flag, sample(flag)) for flag in plain}
    assert len(flags) > 200
    assert None not in flags.values()
    args = parser.parse_args(to_argv(flags, facts))
    destinations = {o: action.dest for action in parser._actions for o in action.option_strings}
    assert {f.name: getattr(args, destinations[f.options[0]]) for f in plain} == flags


def test_structured_values_arrive_whole(parser, facts, load):
    template = "--{{ messages }}\n='a.b' \"c\""
    settings = load(
        LORA_MODULES='[{"name": "a,b", "path": "/x=y"}, "c=org/c"]',
        CUSTOM_CHAT_TEMPLATE=template,
        OPENAI_SERVED_MODEL_NAME_OVERRIDE="My Model,v1.5",
        LIMIT_MM_PER_PROMPT="image=2",
        COMPILATION_CONFIG='{"cudagraph_capture_sizes": [1, 2]}',
        SPECULATIVE_MODEL="[ngram]",
        NUM_SPECULATIVE_TOKENS="3",
        ALLOWED_ORIGINS="https://a.example",
        DEVICE_IDS="2,3",
    )
    args = parser.parse_args(to_argv({**settings.flags, "model": "/m", "seed": None}, facts))
    adapters = [dataclasses.astuple(adapter)[:2] for adapter in args.lora_modules]
    assert adapters == [("a,b", "/x=y"), ("c", "org/c")]
    assert (args.model, args.chat_template) == ("/m", template)
    assert args.served_model_name == ["My Model", "v1.5"]
    assert args.limit_mm_per_prompt == {"image": 2}
    assert args.compilation_config.cudagraph_capture_sizes == [1, 2]
    assert args.speculative_config == {"method": "ngram", "num_speculative_tokens": 3}
    assert (args.allowed_origins, args.device_ids) == (["https://a.example"], [2, 3])


def test_the_consoles_defaults_arrive_as_they_were_loaded(parser, facts, load):
    flags = load(**console_variables()).flags
    args = parser.parse_args(to_argv(flags, facts))
    assert {name: getattr(args, name) for name in flags} == flags


def test_extra_args_mean_the_same_here_as_to_vllm(parser, facts, load):
    words = ["-tp", "2", "--max_model_len=4K", "--no-enable-prefix-caching", "-O2", "--seed", "0"]
    words += ["--hf-overrides.a.b", "1k", "--hf-overrides.c+", "x,y", "--served-model-name", "a"]
    words += ["--override-generation-config", json.dumps({"top_k": 5}, separators=(",", ":"))]
    flags = load(VLLM_EXTRA_ARGS=" ".join(f"'{word}'" for word in words)).flags
    ours, theirs = parser.parse_args(to_argv(flags, facts)), parser.parse_args(words)
    assert len(flags) == 8
    assert all(getattr(ours, name) == getattr(theirs, name) for name in flags)
