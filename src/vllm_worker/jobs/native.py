"""A native job (`prompt` or `messages`) as the body of an OpenAI request."""

from typing import Any

from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.jobs.refusals import invalid, quote, refuse, unknown_field
from vllm_worker.jobs.request import CHAT, COMPLETIONS, JobContext, Json
from vllm_worker.jobs.structured import translate_structured_output
from vllm_worker.jobs.values import as_object, as_type, put, unquote

DEFAULT_PROMPT_TOKENS = 100

SHAPE_FIELDS = ("prompt", "messages", "openai_route", "openai_input", "route", "body", "method")
_NATIVE_FIELDS = ("prompt", "messages", "sampling_params", "apply_chat_template")
# Old clients still send these. Chunks now size themselves, and a whole reply has both formats.
OLD_FIELDS = ("max_batch_size", "min_batch_size", "batch_size_growth_factor", "use_openai_format")


def native_body(job: Json, context: JobContext) -> tuple[str, Json]:
    """The route and the body."""
    fields = _flatten(job)
    route, content = _take_content(fields, context)
    translate_structured_output(fields, route)
    _translate_sampling_params(fields, route)
    known = context.facts.request_fields[route]
    for name, value in fields.items():
        if name not in known:
            raise _not_a_field(name, route, context)
        fields[name] = as_type(name, value, known[name])
    if route == COMPLETIONS and fields.get("max_tokens") is None:
        fields["max_tokens"] = DEFAULT_PROMPT_TOKENS
    return route, fields | content


def _flatten(job: Json) -> Json:
    """One level, so that a field is honoured on either side of `sampling_params`."""
    fields = {name: value for name, value in job.items() if value is not None}
    for group in ("sampling_params", "extra_body"):
        for name, value in as_object(group, fields.pop(group, None)).items():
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
    if name == "prompt" and isinstance(content, list) and not templated:
        return COMPLETIONS, {"prompt": content}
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
    if "best_of" in fields and unquote(fields.pop("best_of")) != unquote(fields.get("n", 1)):
        raise refuse(
            Code.UNSUPPORTED_FIELD,
            '"best_of" differs from "n", and vLLM no longer picks among candidates.',
            'Ask for "n" choices with "logprobs", and pick one yourself.',
        )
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


def _known_names(route: str, context: JobContext) -> set[str]:
    return {*_NATIVE_FIELDS, *context.facts.request_fields[route]}


def _not_a_field(name: str, route: str, context: JobContext) -> WorkerError:
    if name in context.facts.request_fields[CHAT]:
        message, hint = "applies to a chat only", 'Send "messages", or set "apply_chat_template".'
    elif name in context.facts.request_fields[COMPLETIONS]:
        message, hint = "applies to a plain prompt only", 'Send "prompt", or remove it.'
    elif name in context.facts.sampling_params:
        message, hint = "is a sampling parameter that vLLM does not take per request", "Remove it."
    else:
        return unknown_field(name, _known_names(route, context))
    return refuse(Code.UNSUPPORTED_FIELD, f"{quote(name)} {message}.", hint)


def _nothing_to_run(fields: Json, context: JobContext) -> WorkerError:
    shapes = 'Send "prompt", "messages", "openai_route" with "openai_input", or "route".'
    known = _known_names(CHAT, context) | _known_names(COMPLETIONS, context) | {*SHAPE_FIELDS}
    for name in fields:
        if name not in known and not name.startswith("guided_"):
            error = unknown_field(name, SHAPE_FIELDS)
            return refuse(error.code, error.message, f"{error.hint} {shapes}")
    return invalid("The job has no prompt, messages or route, or they are empty.", shapes)
