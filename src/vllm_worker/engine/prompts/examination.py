"""The verdicts on a tokenizer and its templates, with no engine. Loads no vLLM.

`python -m` reads the arguments of `examine` and prints its result, as JSON.
"""

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from vllm_worker.engine.prompts import messages
from vllm_worker.engine.prompts.adapter_template import load_adapter_template, read_template_files
from vllm_worker.engine.prompts.form import QUESTION, Message, Vocabulary, learn_form, sample_tool
from vllm_worker.engine.prompts.sandbox import Sandbox
from vllm_worker.engine.prompts.tokenizer_checks import (
    check_tokenizer,
    token_without_embedding,
    truest_tokenizer,
    vocabulary_of,
)
from vllm_worker.errors import WorkerError

_Apply = Callable[..., Any]  # takes `messages` and the template's other variables


def examine(
    *,
    folder: str,
    template: str | None,
    tries_template: bool,
    variables: Mapping[str, Any],
    adapters: Mapping[str, str],
    embeddings: int,
    generation_ends: int | list[int] | None,
    generates: bool,
    is_multimodal: bool,
    trust_remote_code: bool,
) -> dict[str, Any]:
    from transformers import AutoTokenizer, TokenizersBackend

    labelled = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    tokenizer = truest_tokenizer(labelled, lambda: TokenizersBackend.from_pretrained(folder))
    notes, vocabulary = [], vocabulary_of(tokenizer, generation_ends)
    if tokenizer is not labelled:
        label = type(labelled).__name__
        notes.append(f"The label {label} changes text; the engine gets tokenizer.json as it is.")
    if not template and not tokenizer.chat_template:  # a processor's
        template = read_template_files(Path(folder)).templates.get("default")

    def of_model(messages: list[Message], **more: Any) -> Any:
        return tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, **more
        )

    def verdicts(name: str, apply: _Apply) -> Iterator[str]:
        given = functools.partial(apply, **variables)
        return _verdicts(name, given, tokenizer, vocabulary, embeddings)

    try:
        check_tokenizer(tokenizer, embeddings, generates=generates)
        if generates and tries_template and (template or tokenizer.chat_template):
            notes += verdicts("The model's chat template", of_model)
        with contextlib.closing(Sandbox()) as sandbox:
            for name, path in adapters.items():
                own = load_adapter_template(
                    name, Path(path), tokenizer, vocabulary, sandbox, is_multimodal=is_multimodal
                )
                if own:
                    notes.append(f"The adapter {name} has a chat template of its own.")
                    notes += verdicts(own.name, lambda own=own, **given: own.render(given))
    except WorkerError as error:
        return {"notes": notes, "error": [error.code, error.message, error.hint]}
    return {"notes": notes, "error": None}


def _verdicts(
    name: str, apply: _Apply, tokenizer: Any, vocabulary: Vocabulary, embeddings: int
) -> Iterator[str]:
    """Raises if every chat would be refused."""
    question: Message = {"role": "user", "content": QUESTION}
    # Some templates take a message's content only as a list of parts.
    as_text = _rendered(apply, False, [question], True)
    takes_parts = QUESTION not in as_text and QUESTION in _rendered(apply, True, [question], True)
    render = functools.partial(_rendered, apply, takes_parts)
    if not (prompt := render([question], True)):
        yield f"{name} refuses a chat of one plain question."
        return
    if QUESTION not in prompt:
        raise messages.dropped_message("user", name)
    form = learn_form(render, vocabulary)
    highest = max(tokenizer.encode(prompt + form.opening, add_special_tokens=False), default=0)
    if embeddings and highest >= embeddings:
        raise token_without_embedding(tokenizer.convert_ids_to_tokens(highest), highest, embeddings)
    if form.opening:
        yield f"{name} does not open the model's turn; the worker adds {form.opening!r}."
    if form.turn_end:
        yield f"{name} ends a turn with {form.turn_end}, which is no eos_token; replies end there."
    instructed = [question | {"role": "system"}, question]
    text = render(messages.numbered(instructed), True)
    if text and messages.dropped_role(instructed, text) == "system":
        yield f"{name} skips system messages, so chats with one are refused."
    tools = [sample_tool(messages.TOOL_NAME)]
    texts = [render(chat, True, tools=tools) for chat in ([question], instructed)]
    if any(texts) and messages.TOOL_NAME not in "".join(texts):
        yield f"{name} never lists tools, so chats with tools are refused."


def _rendered(apply: _Apply, parts: bool, chat: list[Message], asks: bool, **more: Any) -> str:
    if parts:
        chat = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]
    try:
        return str(apply(messages=chat, add_generation_prompt=asks, **more)) or " "
    except WorkerError:
        raise
    except Exception:  # a template may refuse in any way
        return ""


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers loads in half the time
    with contextlib.redirect_stdout(sys.stderr):
        verdict = examine(**json.load(sys.stdin))
    json.dump(verdict, sys.stdout)
