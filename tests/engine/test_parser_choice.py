import json
from types import SimpleNamespace

import pytest

from testbed.harness import Endpoint
from testbed.real_models import write_small_model
from testbed.tokenizers import write_tokenizer
from tests.engine import chat_templates as templates
from tests.features.support import QUESTION, chat_text
from tests.support import COMMAND, Process
from vllm_worker.engine.parsers.subject import Subject
from vllm_worker.settings import load_settings
from vllm_worker.startup.parsers import known_choice, tool_parser_for
from vllm_worker.vllm_facts.facts import load_facts

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n"
CALL += "</function>\n</tool_call>"


def chosen(folder, template, model_type="llama"):
    from vllm_worker.engine.parsers.choice import choose

    return choose(Subject(tokenizer=write_tokenizer(folder, template), model_type=model_type))


@pytest.mark.engine
@pytest.mark.parametrize(
    ("template", "model_type", "tools", "reasoning"),
    [
        ("HERMES", "llama", "hermes", None),  # a fine-tune's template outweighs its family
        ("QWEN3", "qwen3", "hermes", "qwen3"),
        ("QWEN_XML", "qwen3_moe", "qwen3_coder", None),
        ("LLAMA", "llama", "llama3_json", None),
        ("PYTHONIC", "gemma3", "pythonic", None),
        ("MISTRAL", "mistral", "mistral", None),
        ("DEEPSEEK", "deepseek_v3", "deepseek_v31", None),
        ("GLM", "glm4_moe", "glm45", None),
        ("KIMI", "deepseek_v3", "kimi_k2", None),
        ("ALWAYS_THINKS", "deepseek_v3", None, "deepseek_r1"),
        ("ALWAYS_THINKS", "qwen2", None, "deepseek_r1"),
        ("KIMI_THINKING", "kimi_k2", "kimi_k2", "kimi_k2"),
        ("OPENS_IN_TEXT", "olmo3", "olmo3", "olmo3"),
        ("THINKS_IF_ASKED", "llama", "hermes", "deepseek_v3"),
        ("CLOSES_UNLESS_ASKED", "qwen3_5", "hermes", "qwen3"),
        ("GEMMA4", "gemma4", "gemma4", "gemma4"),
        ("LISTS_ONLY", "lfm2", "lfm2", None),
        ("LISTS_ONLY", "llama", None, None),
        ("DESCRIBES_CALLS", "lfm2", "hermes", None),
        ("UNKNOWN_FORM", "a_later_family", None, None),
    ],
)
def test_the_template_decides(tmp_path, template, model_type, tools, reasoning):
    choice = chosen(tmp_path, getattr(templates, template), model_type)
    assert (choice.tools, choice.reasoning) == (tools, reasoning)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("template", "model_type", "advice"),
    [
        (templates.UNKNOWN_FORM, "llama", "None of vLLM's parsers comes near"),
        (templates.UNKNOWN_FORM, "cohere2", "the Python package cohere_melody"),
        (templates.LISTS_ONLY, "qwen2", "CUSTOM_CHAT_TEMPLATE"),
    ],
    ids=["an unknown form", "a parser that needs a package", "no calls"],
)
def test_the_advice_names_no_parser_that_cannot_help(tmp_path, template, model_type, advice):
    choice = chosen(tmp_path, template, model_type)
    _, hint = tool_parser_for(load_settings({}, load_facts()), choice).no_tools_because
    assert advice in hint
    assert "nearest" not in hint


@pytest.mark.engine
def test_a_parser_that_changes_plain_answers_is_only_the_nearest(tmp_path, monkeypatch):
    from vllm.tool_parsers import ToolParserManager

    class Careless(ToolParserManager.get_tool_parser("hermes")):
        def extract_tool_calls_streaming(self, *args, **kwargs):
            delta = super().extract_tool_calls_streaming(*args, **kwargs)
            if delta and delta.content:
                delta.content = delta.content.replace("\n", " ")
            return delta

    monkeypatch.setitem(ToolParserManager.tool_parsers, "careless", Careless)
    monkeypatch.setattr(ToolParserManager, "list_registered", lambda: ["careless"])
    choice = chosen(tmp_path, templates.HERMES)
    parsers = tool_parser_for(load_settings({}, load_facts()), choice)
    assert parsers.tools is None
    assert "The nearest is careless" in parsers.no_tools_because[1]


@pytest.mark.engine
@pytest.mark.parametrize(
    ("template", "may_never_think"),
    [("QWEN3", False), ("ALWAYS_THINKS", False), ("KIMI_THINKING", True)],
)
def test_a_template_that_asks_for_no_thought_may_get_none(tmp_path, template, may_never_think):
    assert chosen(tmp_path, getattr(templates, template)).may_never_think is may_never_think


def test_a_choice_of_the_first_method_is_not_reused(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(templates.QWEN3)
    subject = Subject(tokenizer=str(tmp_path))
    old = ["parsers", 1, subject.identity()]
    cache = SimpleNamespace(recall=lambda topic: {"reasoning": "olmo3"} if topic == old else {})
    assert known_choice(load_settings({}, load_facts()), subject, cache) is None


@pytest.mark.parametrize(
    ("variables", "for_tools", "for_all"),
    [
        ({}, "auto", None),
        ({"TOOL_CALL_PARSER": "Auto", "ENABLE_AUTO_TOOL_CHOICE": "false"}, "auto", None),
        ({"ENABLE_AUTO_TOOL_CHOICE": "true"}, "auto", None),
        ({"ENABLE_AUTO_TOOL_CHOICE": "false"}, "off", None),
        ({"TOOL_CALL_PARSER": "none"}, "off", None),
        ({"VLLM_EXTRA_ARGS": "--tool-call-parser off"}, "off", None),
        ({"TOOL_CALL_PARSER": "hermes"}, "hermes", "hermes"),
        ({"TOOL_CALL_PARSER": "hermes", "ENABLE_AUTO_TOOL_CHOICE": "1"}, None, "hermes"),
    ],
)
def test_the_settings_that_name_or_stop_it(variables, for_tools, for_all):
    settings = load_settings(variables, load_facts())
    assert (settings.tool_parser, settings.flags.get("tool_call_parser")) == (for_tools, for_all)


@pytest.mark.engine
def test_a_worker_calls_tools_with_no_settings_and_changes_no_other_reply(tmp_path):
    import anthropic

    template = templates.QWEN_XML.replace("{{ m.content", templates._THOUGHT + "{{ m.content")
    model = write_small_model(tmp_path / "model", vocab_size=49280)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / "model" / name).unlink()
    write_tokenizer(tmp_path / "model", template)
    variables = {"MODEL_NAME": model, "LOCAL_CACHE_DIR": str(tmp_path / "local")}
    with Endpoint(**variables) as worker:
        client = worker.wait_ready().openai_client()
        forced = {"structured_outputs": {"choice": [CALL]}}
        chat = {"model": model, "messages": QUESTION, "max_tokens": 200, "extra_body": forced}
        [call] = client.chat.completions.create(**chat, tools=TOOLS).choices[0].message.tool_calls
        assert json.loads(call.function.arguments) == {"city": "Paris"}
        chunks = client.chat.completions.create(**chat, tools=TOOLS, stream=True)
        parts = [part.function for c in chunks for part in c.choices[0].delta.tool_calls or ()]
        assert "".join(part.arguments or "" for part in parts) == call.function.arguments
        assert client.chat.completions.create(**chat).choices[0].message.content == CALL
        assert chat_text(client.chat.completions.create(**chat, stream=True)) == CALL

        flat = [{"type": "function", **TOOLS[0]["function"]}]
        reply = client.responses.create(model=model, input="Hi", tools=flat, extra_body=forced)
        assert [item.type for item in reply.output] == ["function_call"]
        claude = anthropic.Anthropic(base_url=f"{worker.url}/openai", api_key="-")
        message = claude.messages.create(
            model=model,
            messages=QUESTION,
            max_tokens=900,
            tools=[{"name": "now", "input_schema": NOTHING, "strict": True}],
            tool_choice={"type": "tool", "name": "now", "disable_parallel_tool_use": True},
            extra_body={"temperature": 0},
        )
        assert (message.content[-1].type, message.content[-1].name) == ("tool_use", "now")
        assert "tool parser: qwen3_coder, chosen by trial" in worker.log
        assert "REASONING_PARSER=auto" in worker.log

    with Process([*COMMAND, "doctor"], **variables) as doctor:
        assert doctor.wait() == 0
        assert "tool parser: qwen3_coder" in doctor.stdout
        assert "trying" not in doctor.stderr  # the worker's choice was kept

    with Endpoint(**variables, REASONING_PARSER="auto") as worker:
        client = worker.wait_ready().openai_client()
        for reply, reasoning, content in [
            ("Paris.", "", "Paris."),
            ("<think>In France.</think>Paris.", "In France.", "Paris."),
        ]:
            # The format holds although this model may never end a thought.
            chat["extra_body"] = {"structured_outputs": {"choice": [reply]}}
            for tools in ({}, {"tools": TOOLS}):
                message = client.chat.completions.create(**chat, **tools).choices[0].message
                assert (message.reasoning or "", message.content) == (reasoning, content)
                chunks = client.chat.completions.create(**chat, **tools, stream=True)
                assert chat_text(chunks) == content
            response = client.responses.create(
                model=model, input="Hi", extra_body=chat["extra_body"]
            )
            assert response.output_text == content
        assert "reasoning parser: deepseek_r1, chosen from the start-up cache" in worker.log
