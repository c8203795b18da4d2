"""A short template in the form of each major family."""


def _template(turn, end, call, *, before="", after="", between="", opens="", thought=""):
    """`call` writes one call from `f`, its function. `turn` takes the role."""
    return (
        "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
        "{% for m in messages %}" + turn.replace("ROLE", "{{ m.role }}") + thought
        + "{{ m.content or '' }}{% if m.tool_calls %}" + before
        + "{% for c in m.tool_calls %}{% set f = c.function %}" + call
        + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + after + "{% endif %}"
        + end + "{% endfor %}"
        "{% if add_generation_prompt %}" + turn.replace("ROLE", "assistant") + opens + "{% endif %}"
    )  # fmt: skip


def _each(argument):
    return "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"


def _deepseeks(name):
    return "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"


_CHATML = ("<|im_start|>ROLE\n", "<|im_end|>\n")
_LLAMA = ("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>")
_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_HERMES = f"<tool_call>\n{_JSON}\n</tool_call>"
_THOUGHT = "{% if m.reasoning %}<think>\n{{ m.reasoning }}\n</think>\n\n{% endif %}"
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_COMMA = "{% if not loop.last %}, {% endif %}"

HERMES = _template(*_CHATML, _HERMES, between="\n")
QWEN3 = _template(*_CHATML, _HERMES, between="\n", thought=_THOUGHT, opens=_SWITCH)
QWEN_XML = _template(
    *_CHATML,
    "<tool_call>\n<function={{ f.name }}>\n"
    + _each("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
    + "</function>\n</tool_call>",
    between="\n",
)
LLAMA = _template(*_LLAMA, _JSON.replace('"arguments"', '"parameters"'), between="; ")
PYTHONIC = _template(
    *_LLAMA,
    "{{ f.name }}(" + _each("{{ k }}={{ v | tojson }}" + _COMMA) + ")",
    before="[",
    between=", ",
    after="]",
)
MISTRAL = _template(
    "[INST]ROLE[/INST]", "</s>", _JSON, before="[TOOL_CALLS][", between=", ", after="]"
)
DEEPSEEK = _template(
    _deepseeks("ROLE").replace("ROLE", "Turn") + "ROLE:",
    _deepseeks("end of sentence"),
    _deepseeks("tool call begin") + "{{ f.name }}" + _deepseeks("tool sep")
    + "{{ f.arguments | tojson }}" + _deepseeks("tool call end"),
    before=_deepseeks("tool calls begin"),
    after=_deepseeks("tool calls end"),
)  # fmt: skip
GLM = _template(
    "<|turn|>ROLE\n",
    "",
    "<tool_call>{{ f.name }}"
    + _each("<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>")
    + "</tool_call>",
)
KIMI = _template(
    *_CHATML,
    "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"  # the name is in the id
    "{{ f.arguments | tojson }}<|tool_call_end|>",
    before="<|tool_calls_section_begin|>",
    after="<|tool_calls_section_end|>",
)
# It opens a thought for the model, and keeps none of earlier turns.
ALWAYS_THINKS = _template(*_CHATML, "", opens="<think>\n").replace(
    "m.content or ''", "(m.content or '').split('</think>')[-1]"
)
# As Olmo 3 Think: it shows only a thought's start, which is no token of the vocabulary.
OPENS_IN_TEXT = _template(*_CHATML, "", opens="{{ '<' ~ 'think>' }}")
KIMI_THINKING = KIMI.replace("{{ m.content", _THOUGHT + "{{ m.content")
THINKS_IF_ASKED = _template(
    *_CHATML, _HERMES, thought=_THOUGHT, opens="{% if enable_thinking %}<think>\n{% endif %}"
)
CLOSES_UNLESS_ASKED = THINKS_IF_ASKED.replace(
    "<think>\n{% endif %}", "<think>\n{% else %}<think>\n\n</think>\n\n{% endif %}"
)
GEMMA4 = _template(
    "<|turn>ROLE\n",
    "<turn|>\n",
    "",
    opens="{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}",
)
# These list the tools, and drop the calls of earlier turns.
LISTS_ONLY = _template(*_CHATML, "") + "{# <|tool_call_start|> <|tool_call_end|> #}"
DESCRIBES_CALLS = LISTS_ONLY.replace(
    "Tools:", 'Answer <tool_call>{"name": ..., "arguments": ...}</tool_call>. Tools:'
)
UNKNOWN_FORM = _template(*_CHATML, "CALL {{ f.name }} WITH " + _each("{{ k }} AS {{ v }};"))
