"""Templates of many forms, in vLLM's own renderer with a real tokenizer and no engine."""

import json

import pytest

from testbed.chat_front import ChatFront
from testbed.real_models import linked_model
from testbed.tokenizers import CARELESS_TEMPLATE, edit_json, write_careless_model
from vllm_worker.engine.prompts.form import sample_tool
from vllm_worker.engine.prompts.sandbox import Overrun, Sandbox
from vllm_worker.engine.prompts.tokenizer_checks import check_tokenizer
from vllm_worker.errors import WorkerError

OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
PROMPT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
TOOLS = [sample_tool("weather")]


def each(turn, after=""):
    return "{% for m in messages %}" + turn + "{% endfor %}" + after


def by_role(user, assistant, after=""):
    return each(
        "{% if m.role == 'user' %}" + user + "{% else %}" + assistant + "{% endif %}", after
    )


def chat(*turns):
    return [dict(zip(("role", "content"), turn.split(": "), strict=True)) for turn in turns]


TEXT = "{{ m.content }}"
TURN = "<|im_start|>{{ m.role }}\n" + TEXT + "<|im_end|>\n"
CHATML, HI = each(TURN, OPENING), chat("user: Hi")
ONE_SYSTEM = each("{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}", OPENING)
NO_SYSTEM = each("{% if m.role != 'system' %}" + TURN + "{% endif %}", OPENING)


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    """Its eos token is <|endoftext|>. <reponame> and <filename> are tokens too."""
    return ChatFront(write_careless_model(tmp_path_factory.mktemp("model")))


def refusal(front, *arguments, **fields):
    with pytest.raises(WorkerError) as caught:
        front.send(*arguments, **fields)
    return caught.value


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (each(TURN), PROMPT),
        (each(TURN, "{{ eos_token }}"), PROMPT),
        (each(TURN, "<|im_start|>assistant\n\n"), PROMPT),
        (each(TURN, "<|im_start|>assistant\n<think>"), PROMPT + "<think>"),
        (by_role(TURN, TURN.replace(TEXT, "<think></think>" + TEXT)), PROMPT),
        (by_role("[I] " + TEXT + " [/I]", " " + TEXT + "{{ eos_token }}"), "[I] Hi [/I]"),
        (by_role("Q: " + TEXT + "\n", "It's \\ 答: " + TEXT + "\n"), "Q: Hi\nIt's \\ 答:"),
        ("{{ messages[0].content }}", "Hi"),
    ],
)
def test_the_models_turn_is_opened_once(front, template, prompt):
    assert front.use(template).send(HI).text == prompt


def test_a_turn_is_not_opened_for_a_job_that_asks_for_none(front):
    front.use(each(TURN))
    assert front.send(HI, add_generation_prompt=False).text == "<|im_start|>user\nHi<|im_end|>\n"
    begun = chat("user: Hi", "assistant: Hel")
    sent = front.send(begun, add_generation_prompt=False, continue_final_message=True)
    assert sent.text == PROMPT + "Hel"


THOUGHT = "{% if m.reasoning %}{{ m.reasoning }}<|im_end|>{% endif %}"


@pytest.mark.parametrize(
    ("template", "ends"),
    [
        (CHATML, ["<|im_end|>"]),
        (each(TURN, "<|im_start|>assistant\n"), ["<|im_end|>"]),
        (each(TURN, "{{ eos_token }}"), ["<|im_end|>"]),
        (CHATML.replace("<|im_end|>", "<|no_token|>"), ["<|no_token|>"]),
        (by_role("<reponame>" + TEXT, "<filename>" + TEXT), ["<reponame>"]),
        (by_role(TURN, TURN.replace(TEXT, TEXT + "<filename>"), OPENING), ["<|im_end|>"]),
        (CHATML.replace("<|im_end|>", "<|im_end|>{{ eos_token }}"), []),
        (CHATML.replace(TEXT, THOUGHT + TEXT), []),
        (by_role("Q: " + TEXT, "<answer>" + TEXT + "</answer>"), []),
    ],
)
def test_a_reply_ends_where_the_template_ends_a_turn(front, template, ends):
    assert front.use(template).send(HI).ends == ends


def test_no_end_is_added_where_none_is_missing_or_wanted(front):
    assert front.use(CHATML, ends=["<|im_end|>"]).send(HI).ends == []
    front.use(CHATML)
    assert front.send(HI, ignore_eos=True).ends == []
    assert front.send(prompt="Once upon a time").ends == []
    assert front.send(prompt=PROMPT).ends == ["<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "role", "written"),
    [
        (CARELESS_TEMPLATE, "USER", "user"),
        (CARELESS_TEMPLATE, "Human", "user"),
        (CARELESS_TEMPLATE.replace("'system'", "'human'"), "human", "human"),
        (CHATML, "User", "user"),
        (CHATML, "human", "human"),
        (CHATML, "narrator", "narrator"),
    ],
)
def test_a_role_is_read_as_meant_unless_the_template_takes_it(front, template, role, written):
    assert front.use(template).send(chat(f"{role}: Hi")).text == PROMPT.replace("user", written)


@pytest.mark.parametrize(
    ("template", "turns", "code"),
    [
        (CARELESS_TEMPLATE, ["critic: Hi", "user: Hi"], "invalid_request"),
        (CARELESS_TEMPLATE, ["user: Hi", "assistant: Wait", "tool: 14"], "invalid_request"),
        (NO_SYSTEM, ["system: Hi", "user: Hi"], "invalid_request"),
        (NO_SYSTEM, ["developer: Hi", "user: Hi"], "invalid_request"),
        (each("{{ m['from'] }}: {{ m['value'] }}"), ["user: Hi"], "chat_template_unusable"),
    ],
)
def test_a_message_that_would_be_lost_is_refused_each_time(front, template, turns, code):
    front.use(template)
    assert [refusal(front, chat(*turns)).code for _ in range(2)] == [code, code]


def test_later_system_messages_are_moved_to_where_the_template_reads_one(front):
    turns = chat("system: A", "user: Hi", "system: B", "user: Hi")
    front.use(ONE_SYSTEM).send(turns[:2])
    for _ in range(2):
        assert front.send(turns).text.startswith("<|im_start|>system\nA\n\nB<|im_end|>")
    assert front.use(CHATML).send(turns).text.count("system") == 2


def test_a_template_may_rewrite_a_text_or_leave_out_earlier_turns(front):
    front.use("{{ messages[-1].content | upper | tojson }}")
    assert front.send(chat("user: Ho", "assistant: Ha", 'user: "hi"')).text == '"\\"HI\\""'


def test_tools_are_refused_unless_the_model_sees_them_or_need_not(front):
    asked = chat("user: The weather, please")
    named = {"type": "function", "function": {"name": "weather"}}
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    front.use("{% if tools %}You have tools.{% endif %}{{ listed }}" + CHATML)
    front.send(asked, tools=TOOLS, tool_choice="none")
    front.send(asked, tools=strict, tool_choice=named)
    front.send(asked, tools=strict, tool_choice="required")
    front.send(asked, tools=TOOLS, chat_template_kwargs={"listed": TOOLS})
    for tools, choice in ((strict, "auto"), (TOOLS, named), (strict * 2, "required")):
        assert refusal(front, asked, tools=tools, tool_choice=choice).code == "unsupported_field"
    front.use("{{ tools | tojson }}" + CHATML)
    assert "The weather to come" in front.send(asked, tools=TOOLS).text


def adapter(folder, template=None, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if template:
        (folder / "chat_template.jinja").write_text(template, "utf-8-sig")
    return folder


def test_an_adapters_template_gets_the_same_repairs_and_checks(front, tmp_path):
    template = CARELESS_TEMPLATE.replace("<|im_end|>", "{{ eos_token }}")
    front.use(CHATML, ends=["<|im_end|>"], own=adapter(tmp_path, template, eos_token="<filename>"))
    sent = front.send(chat("human: Hi"), model="own")
    assert (sent.text, sent.ends) == (PROMPT.replace("<|im_end|>", "<filename>"), ["<filename>"])
    assert "adapter own never lists" in refusal(front, HI, model="own", tools=TOOLS).message
    assert vars(front.send(HI)) == {"text": PROMPT, "ends": []}


def test_an_adapters_template_may_be_one_for_tools_or_take_parts(front, tmp_path):
    named = {"default": each("{{ m.content[0].text }}"), "tool_use": "{{ tools }}{{ messages }}"}
    listed = [{"name": name, "template": text} for name, text in named.items()]
    front.use(None, own=adapter(tmp_path, chat_template=listed))
    assert front.send(HI, model="own").text == "Hi"
    assert "weather" in front.send(HI, model="own", tools=TOOLS).text


def test_the_owners_template_holds_for_a_copy_of_the_models_and_for_the_model(front, tmp_path):
    copy = adapter(tmp_path, front.tokenizer.chat_template)
    front.use("Owner: {{ messages[0].content }}", copy=copy)
    assert front.send(HI, model="copy").text == "Owner: Hi"
    front.use("Owner: {{ messages[0].content }}", base=adapter(tmp_path, CHATML))
    assert front.send(HI, model="base").text == "Owner: Hi"


@pytest.mark.parametrize(
    ("template", "settings", "code"),
    [
        ("{% if", {}, "chat_template_unusable"),
        (CHATML + " " * 200_000, {}, "chat_template_unusable"),
        (CHATML + "{{ 'a' * (messages | length) * 10**10 }}", {}, "chat_template_unusable"),
        (None, {"chat_template": {"a": 1}}, "chat_template_unusable"),
        (each(TEXT + "{{ eos_token }}"), {"eos_token": "<|new|>"}, "tokenizer_unusable"),
        (CHATML, {"added_tokens_decoder": {"7": {"content": "<|im_end|>"}}}, "tokenizer_unusable"),
    ],
    ids=["syntax", "length", "memory", "no text", "new token", "moved token"],
)
def test_an_unsound_template_fails_only_its_adapters_chats(
    front, tmp_path, template, settings, code
):
    front.use(CHATML, own=adapter(tmp_path, template, **settings))
    assert refusal(front, HI, model="own").code == code
    assert front.send(prompt="Hi", model="own").text == "Hi"
    assert front.send(HI).text == PROMPT


def test_the_sandbox_runs_no_code_reads_no_file_and_outlives_an_endless_template():
    sandbox = Sandbox(seconds=0.3)
    for template in ("{{ ''.__class__.__mro__ }}", "{% include 'pyproject.toml' %}"):
        with pytest.raises(ValueError, match=r"unsafe|no loader"):
            sandbox.render(template, {})
    with pytest.raises(Overrun):
        sandbox.render("{% for a in range(99999) %}" * 2 + "{% endfor %}" * 2, {})
    assert (
        sandbox.render("{% generation %}{{ a | tojson }}{% endgeneration %}", {"a": "<é"}) == '"<é"'
    )
    sandbox.close()


def test_a_chat_that_overruns_a_template_does_not_spoil_it(front, tmp_path):
    greedy = CHATML + "{% if messages[0].content == 'More' %}{{ messages[0].content * 10**6 }}"
    greedy += "{% endif %}"
    front.use(CHATML, own=adapter(tmp_path, greedy))
    with pytest.raises(Exception, match="too much time or memory"):
        front.send(chat("user: More"), model="own")
    assert front.send(HI, model="own").text == PROMPT


def test_a_killed_sandbox_is_not_blamed_on_the_template(monkeypatch):
    sandbox, victims = Sandbox(), [True, True, True]
    start = sandbox._running_child

    def start_and_kill():
        child = start()
        if victims and victims.pop():
            child.kill()
        return child

    monkeypatch.setattr(sandbox, "_running_child", start_and_kill)
    with pytest.raises(WorkerError) as caught:
        sandbox.render("a", {})
    assert caught.value.to_dict()["retryable"]
    assert (sandbox.render("a", {}), victims) == ("a", [])
    sandbox.close()


def test_one_jobs_variables_decide_nothing_for_the_next(front):
    front.use(each("{% if m.role != 'system' or full %}" + TURN + "{% endif %}", OPENING))
    messages = chat("system: Be brief.", "user: Hi")
    assert "Be brief." in front.send(messages, chat_template_kwargs={"full": True}).text
    assert "would never see it" in refusal(front, messages).message


def test_tokenizer_json_wins_only_over_a_label_that_changes_text(front, tmp_path):
    from vllm.tokenizers import get_tokenizer

    text = "land, city\n\n  é 日本 ☕"
    assert front.tokenizer.decode(front.tokenizer.encode(text)) == text
    assert "GPT2" in type(get_tokenizer(linked_model(tmp_path))).__name__


def test_a_tokenizer_must_keep_spaces_and_fit_the_embeddings(front, tmp_path):
    from transformers import AutoTokenizer

    for embeddings in (49_000, 49_152, 151_936, 0):
        check_tokenizer(front.tokenizer, embeddings, generates=True)
    with pytest.raises(WorkerError, match=r"49,152 tokens.* 32,000"):
        check_tokenizer(front.tokenizer, 32_000, generates=True)
    linked_model(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    lossy = AutoTokenizer.from_pretrained(tmp_path)
    check_tokenizer(lossy, 49_152, generates=False)
    with pytest.raises(WorkerError, match="thecapitalofaland"):
        check_tokenizer(lossy, 49_152, generates=True)
