"""Turns a native job, which has a `prompt` or `messages`, into the body of an OpenAI request."""

from dataclasses import dataclass
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.jobs.leniency import drop_unknown_model, fit_max_tokens
from vllm_worker.jobs.nested_fields import SHAPE_FIELDS, flatten_job
from vllm_worker.jobs.prompt_lists import check_prompt_list
from vllm_worker.jobs.refusals import invalid, refuse, unknown_field
from vllm_worker.jobs.request import CHAT, COMPLETIONS, JobContext, Json
from vllm_worker.jobs.route_fields import fit_to_route
from vllm_worker.jobs.spellings import MEANINGS
from vllm_worker.jobs.system_prompt import take_system_prompt, with_system_prompt
from vllm_worker.jobs.values import as_type, unquote

DEFAULT_PROMPT_TOKENS = 100


@dataclass(frozen=True)
class Native:
    route: str
    body: Json
    warnings: list[str]
    chats: list[str]  # prompts that each become a chat, appended to the messages in `body`
    was_plain: bool  # a plain prompt that became a chat only because it has a system prompt


def read_native(job: Json, context: JobContext) -> Native:
    warnings: list[str] = []
    fields = flatten_job(job, warnings)
    system_prompt = take_system_prompt(fields)
    content = _take_content(fields, context)
    templated = fields.pop("apply_chat_template", None)
    if templated is not None:
        templated = as_type("apply_chat_template", templated, {"boolean"})
    is_plain = not (templated or _is_conversation(content))
    if is_plain and system_prompt:
        _check_can_be_chat(content, templated)
    route = COMPLETIONS if is_plain and not system_prompt else CHAT

    chats: list[str] = []
    if isinstance(content, list) and not _is_conversation(content):
        check_prompt_list(content, text_only=route == CHAT)
        if route == CHAT:
            chats, content = content, []
    if route == COMPLETIONS:
        fields["prompt"] = content
    else:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        fields["messages"] = with_system_prompt(messages, system_prompt)

    _translate_logprobs(fields, route)
    drop_unknown_model(fields, context, warnings)
    fit_to_route(fields, route, context, warnings)
    fit_max_tokens(fields, context, warnings)
    if is_plain and fields.get("max_tokens") is None:
        fields["max_tokens"] = DEFAULT_PROMPT_TOKENS
    return Native(route, fields, warnings, chats, was_plain=is_plain and route == CHAT)


def _take_content(fields: Json, context: JobContext) -> Any:
    """Removes and returns the job's text, list of prompts, token ids or chat messages."""
    messages, prompt = fields.pop("messages", None), fields.pop("prompt", None)
    quoted = unquote(messages)
    if _is_conversation(quoted):
        return quoted
    # As in worker-vllm, the value decides and not its key: a list of objects is a chat, and text is
    # a prompt.
    name, content = ("messages", messages) if messages else ("prompt", prompt)
    if content is None or content in ("", []):
        raise _nothing_to_run(fields, context)
    if isinstance(content, str) or (name == "prompt" and isinstance(content, list)):
        return content
    raise invalid(
        f'"{name}" is neither text nor a list of messages.',
        'Send "prompt": "text", or "messages": [{"role": "user", "content": "text"}].',
    )


def _check_can_be_chat(prompt: Any, templated: bool | None) -> None:
    """Refuses a system prompt if the chat template, which it needs, cannot be applied."""
    if templated is False:
        why, hint = '"apply_chat_template" is false', 'Set "apply_chat_template" to true'
    elif not isinstance(prompt[0], str):
        why, hint = "the prompt is not text", "Send text"
    else:
        return
    raise refuse(
        Code.UNSUPPORTED_FIELD,
        f"A system prompt needs the chat template, but {why}.",
        f'{hint}, or put the system prompt in "prompt" yourself.',
    )


def _is_conversation(value: object) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(type(item) is dict for item in value)


def _translate_logprobs(fields: Json, route: str) -> None:
    """Converts `logprobs`, which is a count for completions and a boolean for a chat."""
    logprobs = unquote(fields.get("logprobs"))
    if route == CHAT:
        if type(logprobs) is int:
            fields["logprobs"] = True
            fields.setdefault("top_logprobs", logprobs)
        return
    if logprobs is True:
        fields["logprobs"] = fields.pop("top_logprobs", 0)
    elif logprobs is False:
        del fields["logprobs"]


def _nothing_to_run(fields: Json, context: JobContext) -> WorkerError:
    shapes = 'Send "prompt", "messages", "batch", "openai_route" with "openai_input", or "route".'
    real = context.facts.request_fields
    known = {*real[CHAT], *real[COMPLETIONS], *SHAPE_FIELDS, *MEANINGS, "apply_chat_template"}
    for name in fields:
        if name not in known and not name.startswith("guided_"):
            error = unknown_field(name, SHAPE_FIELDS)
            return refuse(error.code, error.message, f"{error.hint} {shapes}")
    return invalid("The job has no prompt, messages or route, or they are empty.", shapes)
