"""A native job (`prompt` or `messages`) as the body of an OpenAI request."""

from dataclasses import dataclass
from typing import Any

from vllm_worker.errors import WorkerError
from vllm_worker.jobs.leniency import (
    NATIVE_FIELDS,
    drop_strangers,
    drop_unknown_model,
    field_name,
    fit_max_tokens,
    known_names,
)
from vllm_worker.jobs.prompt_lists import check_prompt_list
from vllm_worker.jobs.refusals import invalid, refuse, unknown_field
from vllm_worker.jobs.request import CHAT, COMPLETIONS, JobContext, Json
from vllm_worker.jobs.structured import translate_structured_output
from vllm_worker.jobs.values import as_object, as_type, put, unquote

DEFAULT_PROMPT_TOKENS = 100

SHAPE_FIELDS = ("prompt", "messages", "openai_route", "openai_input", "route", "body", "method")
# Old clients still send these. Chunks now size themselves, and a whole reply has both formats.
OLD_FIELDS = ("max_batch_size", "min_batch_size", "batch_size_growth_factor", "use_openai_format")


@dataclass(frozen=True)
class Native:
    route: str
    body: Json
    warnings: list[str]
    chats: list[str]  # prompts that each become a chat; `body` then has no messages


def read_native(job: Json, context: JobContext) -> Native:
    warnings: list[str] = []
    fields = _flatten(job, warnings)
    route, content = _take_content(fields, context)
    translate_structured_output(fields, route)
    _translate_sampling_params(fields, route)
    drop_strangers(fields, route, context, warnings)
    drop_unknown_model(fields, context, warnings)
    known = context.facts.request_fields[route]
    fields = {name: as_type(name, value, known[name]) for name, value in fields.items()}
    fit_max_tokens(fields, context, warnings)
    if route == COMPLETIONS and fields.get("max_tokens") is None:
        fields["max_tokens"] = DEFAULT_PROMPT_TOKENS
    chats = content.pop("chats", [])
    return Native(route, fields | content, warnings, chats)


def _flatten(job: Json, warnings: list[str]) -> Json:
    """One level, so that a field is honoured on either side of `sampling_params`."""
    fields = {name: value for name, value in job.items() if value is not None}
    for name, value in as_object("sampling_params", fields.pop("sampling_params", None)).items():
        if value is None:
            continue
        if name in fields and unquote(fields[name]) != unquote(value):
            # As in worker-vllm, which reads these few from the top level and the rest from here.
            outer_wins = name in (*NATIVE_FIELDS, "stream")
            winner = "at the top level" if outer_wins else 'in "sampling_params"'
            warnings.append(f"{field_name(name)} is given twice; the one {winner} is used.")
            if outer_wins:
                continue
        fields[name] = value
    for name, value in as_object("extra_body", fields.pop("extra_body", None)).items():
        if value is not None:
            put(fields, name, value)
    for name in OLD_FIELDS:
        fields.pop(name, None)
    return fields


def _take_content(fields: Json, context: JobContext) -> tuple[str, Json]:
    messages, prompt = fields.pop("messages", None), fields.pop("prompt", None)
    templated = as_type(
        "apply_chat_template", fields.pop("apply_chat_template", False), {"boolean"}
    )
    if _is_conversation(quoted := unquote(messages)):
        return CHAT, {"messages": quoted}
    # worker-vllm went by the value and not by its key: a list is a chat, and text is a prompt.
    name, content = ("messages", messages) if messages else ("prompt", prompt)
    if _is_conversation(content):
        return CHAT, {"messages": content}
    if content is None or content in ("", []):
        raise _nothing_to_run(fields, context)
    if isinstance(content, str):
        if templated:
            return CHAT, {"messages": [{"role": "user", "content": content}]}
        return COMPLETIONS, {"prompt": content}
    if name == "prompt" and isinstance(content, list):
        check_prompt_list(content, text_only=templated)
        return (CHAT, {"chats": content}) if templated else (COMPLETIONS, {"prompt": content})
    raise invalid(
        f'"{name}" is neither text nor a list of messages.',
        'Send "prompt": "text", or "messages": [{"role": "user", "content": "text"}].',
    )


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(type(item) is dict for item in value)


def _translate_sampling_params(fields: Json, route: str) -> None:
    """Where vLLM's SamplingParams and its OpenAI requests spell one thing differently."""
    if "extra_args" in fields:
        put(fields, "vllm_xargs", fields.pop("extra_args"))
    if unquote(fields.get("detokenize")) is True:
        del fields["detokenize"]
    if "best_of" in fields and unquote(fields["best_of"]) == unquote(fields.get("n", 1)):
        del fields["best_of"]
    logprobs = unquote(fields.get("logprobs"))
    if route == CHAT:
        if type(logprobs) is int:
            fields["logprobs"] = True
            fields.setdefault("top_logprobs", logprobs)
        return
    if "max_completion_tokens" in fields:
        put(fields, "max_tokens", fields.pop("max_completion_tokens"))
    if logprobs is True:
        fields["logprobs"] = fields.pop("top_logprobs", 0)
    elif logprobs is False:
        del fields["logprobs"]


def _nothing_to_run(fields: Json, context: JobContext) -> WorkerError:
    shapes = 'Send "prompt", "messages", "batch", "openai_route" with "openai_input", or "route".'
    known = known_names(CHAT, context) | known_names(COMPLETIONS, context) | {*SHAPE_FIELDS}
    for name in fields:
        if name not in known and not name.startswith("guided_"):
            error = unknown_field(name, SHAPE_FIELDS)
            return refuse(error.code, error.message, f"{error.hint} {shapes}")
    return invalid("The job has no prompt, messages or route, or they are empty.", shapes)
