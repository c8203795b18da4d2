"""What worker-vllm lets pass in a native job. We serve it too, with a warning."""

import re
from collections.abc import Iterable

from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.jobs.refusals import nearest, quote, refuse, unknown_field
from vllm_worker.jobs.request import CHAT, COMPLETIONS, JobContext, Json
from vllm_worker.jobs.values import as_type

NATIVE_FIELDS = ("prompt", "messages", "sampling_params", "apply_chat_template")

_MOST_NAMED = 10
_PLAIN_NAME = re.compile(r"[\w.-]{1,40}", re.ASCII)
# They bind the output's form. Ignored, they would give text that the caller's code cannot read.
_CONSTRAINTS = frozenset(
    {"json_schema", "schema", "grammar", "regex", "ebnf", "logits_processors"}
    | {"tools", "tool_choice", "functions", "function_call"}
)
# vLLM has fields of these names, and so have many clients, with values of their own.
_LABELS = ("user", "priority", "request_id", "session_id")
_NO_TYPOS = frozenset({"mode", "speed", "users", "models"})
_ADVICE = {
    "max_new_tokens": 'use "max_tokens"',
    "max_length": 'use "max_tokens"',
    "stop_sequences": 'use "stop"',
    "system_prompt": 'put a system message in "messages"',
    "best_of": 'vLLM no longer picks among candidates; use "n"',
}


def known_names(route: str, context: JobContext) -> set[str]:
    return {*NATIVE_FIELDS, *context.facts.request_fields[route]}


def field_name(name: str) -> str:
    """Warnings are logged, so a key that may be a sentence of the caller's is left out."""
    return f'"{name}"' if _PLAIN_NAME.fullmatch(name) else "A field"


def drop_strangers(fields: Json, route: str, context: JobContext, warnings: list[str]) -> None:
    known = context.facts.request_fields[route]
    strangers = [name for name in fields if name not in known]
    for name in _CONSTRAINTS.intersection(strangers):
        if fields[name] not in ([], {}, "", "none"):
            raise _would_be_dropped(name, context)
    names = known_names(route, context)
    real = known_names(CHAT, context) | known_names(COMPLETIONS, context)
    # Comparing is slow, and a job with more strangers than this is no slip of the finger.
    for name in strangers[: 10 * _MOST_NAMED]:
        if name not in real and (meant := _typo_of(name, names)):
            raise unknown_field(name, [meant])
    for name in strangers[:_MOST_NAMED]:
        advice = _ADVICE.get(name) or _why_unused(name, context)
        warnings.append(f"{field_name(name)} is ignored: {advice}.")
    if len(strangers) > _MOST_NAMED:
        warnings.append(f"{len(strangers) - _MOST_NAMED} more unknown fields are ignored.")
    for name in strangers:
        del fields[name]
    for name in fields.keys() & _LABELS:
        try:
            as_type(name, fields[name], known[name])
        except WorkerError:
            del fields[name]
            warnings.append(f'"{name}" is ignored: vLLM\'s field of that name has another type.')


def _typo_of(name: str, known: Iterable[str]) -> str | None:
    if name in _NO_TYPOS or not _PLAIN_NAME.fullmatch(name):
        return None
    letters = _letters(name)
    shuffled = next((real for real in sorted(known) if _letters(real) == letters), None)
    return shuffled or nearest(name, known, cutoff=0.85)


def _letters(name: str) -> list[str]:
    return sorted(filter(str.isalnum, name.lower()))


def _why_unused(name: str, context: JobContext) -> str:
    if name in context.facts.request_fields[CHAT]:
        return "it applies to a chat only"
    if name in context.facts.request_fields[COMPLETIONS]:
        return "it applies to a plain prompt only"
    return "vLLM takes no such field with a request"


def _would_be_dropped(name: str, context: JobContext) -> WorkerError:
    if name in context.facts.request_fields[CHAT]:
        hint = 'Send "messages", or set "apply_chat_template".'
        return refuse(Code.UNSUPPORTED_FIELD, f"{quote(name)} applies to a chat only.", hint)
    hint = 'Use "structured_outputs", "response_format" or "tools".'
    return refuse(Code.UNKNOWN_FIELD, f"{quote(name)} is a constraint that vLLM would drop.", hint)


def drop_unknown_model(fields: Json, context: JobContext, warnings: list[str]) -> None:
    """With adapters, the base model's reply could pass for that of a misspelt adapter."""
    name = fields.get("model")
    if (
        name
        and not context.has_adapters
        and name not in (context.served_model, *context.other_models)
    ):
        del fields["model"]
        warnings.append(f'"model" is ignored: this endpoint serves {context.served_model}.')


def fit_max_tokens(fields: Json, context: JobContext, warnings: list[str]) -> None:
    """vLLM stops where the context is full, but refuses to aim beyond the whole of it."""
    for name in ("max_tokens", "max_completion_tokens"):
        if context.context_length and (fields.get(name) or 0) > context.context_length:
            fields[name] = context.context_length
            warnings.append(f'"{name}" is lowered to fit the context of {fields[name]} tokens.')
