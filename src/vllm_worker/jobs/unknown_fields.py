"""Handles the fields that a route does not have, which vLLM would silently ignore.

The job fails if such a field would have changed the answer, or if it is a typo of a real field. Any
other gets a warning.
"""

from collections.abc import Container

from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.jobs.refusals import field_name, quote, refuse, unknown_field
from vllm_worker.jobs.request import CHAT, COMPLETIONS, Fields, JobContext, Json
from vllm_worker.jobs.spellings import LABELS, MEANINGS, SYSTEM_PROMPT, meaning_of
from vllm_worker.jobs.typos import typo_of
from vllm_worker.jobs.values import as_type, unquote

_MOST_NAMED = 10
# Looking for typos is slow, so only this many unknown fields are examined.
_MOST_COMPARED = 100
_WRAPPERS = ("sampling_params", "extra_body", "apply_chat_template")
# These constrain the output's format. If they were ignored, the caller's code could not parse the
# text.
_CONSTRAINTS = frozenset(
    {"schema", "logits_processors", "tools", "tool_choice", "functions", "function_call"}
)
# Front ends send every setting that they have, mostly with a value that changes nothing.
_EMPTY: tuple[object, ...] = (None, False, "", [], {}, "none", "auto")
_NEUTRAL = {
    "n": (1,),
    "repetition_penalty": (1,),
    "seed": (-1,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
}
_ADVICE = {
    "max_length": 'use "max_tokens"',
    "best_of": 'vLLM no longer picks among candidates; use "n"',
    "do_sample": '"temperature" decides, and 0 takes the likeliest token',
}


def generates(known: Fields) -> bool:
    """Whether a route with these fields generates text, as opposed to embeddings or scores."""
    return "temperature" in known


def screen_unknown_fields(
    fields: Json,
    route: str,
    known: Fields,
    context: JobContext,
    warnings: list[str],
    kept: Container[str] = (),
) -> None:
    """Removes the unknown fields, except those in `kept`, which vLLM judges itself."""
    unknown = [name for name, value in fields.items() if name not in known and value is not None]
    if generates(known):
        for name in unknown:
            if _changes_the_answer(name, fields[name], context):
                raise _would_be_dropped(name, route, context)
    _refuse_typos(unknown[:_MOST_COMPARED], fields, known, context)
    for name in unknown[:_MOST_NAMED]:
        warnings.append(f"{field_name(name)} is ignored: {_why_unused(name, route, context)}.")
    if len(unknown) > _MOST_NAMED:
        warnings.append(f"{len(unknown) - _MOST_NAMED} more unknown fields are ignored.")
    for name in [name for name in fields if name not in kept]:
        if name not in known:
            del fields[name]
        elif name in LABELS and not _fits(name, fields[name], known):
            del fields[name]
            warnings.append(f'"{name}" is ignored: vLLM\'s field of that name has another type.')


def _fits(name: str, value: object, known: Fields) -> bool:
    try:
        as_type(name, value, known[name])
    except WorkerError:
        return False
    return True


def _changes_the_answer(name: str, value: object, context: JobContext) -> bool:
    meaning, facts = meaning_of(name), context.facts
    if meaning == SYSTEM_PROMPT:
        return isinstance(value, str) and value != ""
    samples = meaning in facts.sampling_params and meaning in facts.request_fields[CHAT]
    if not (samples or meaning in _CONSTRAINTS):
        return False
    return value != "" and unquote(value) not in _NEUTRAL.get(meaning, _EMPTY)


def _refuse_typos(names: list[str], fields: Json, known: Fields, context: JobContext) -> None:
    if not names:
        return
    real = {name for other in context.facts.request_fields.values() for name in other}
    real |= {*MEANINGS, *_WRAPPERS}
    synonyms = [name for name in MEANINGS if "_" in name] if generates(known) else []
    # A label cannot change the answer, and a "message" beside "messages" is the caller's own field.
    meant = {*known, *synonyms, *_WRAPPERS} - LABELS - (fields.keys() & {"prompt", "messages"})
    for name in names:
        match = None if name in real else typo_of(name, meant)
        if match:
            raise unknown_field(name, [match])


def _why_unused(name: str, route: str, context: JobContext) -> str:
    fields = context.facts.request_fields
    if route == COMPLETIONS and name in fields[CHAT]:
        return "it applies to a chat only"
    if route == CHAT and name in fields[COMPLETIONS]:
        return "it applies to a plain prompt only"
    return _ADVICE.get(name, f"{route} takes no such field")


def _would_be_dropped(name: str, route: str, context: JobContext) -> WorkerError:
    meaning = meaning_of(name)
    if meaning != SYSTEM_PROMPT and meaning not in context.facts.request_fields[CHAT]:
        hint = 'Use "structured_outputs", "response_format" or "tools".'
        message = f"{quote(name)} is a constraint that vLLM would drop."
        return refuse(Code.UNKNOWN_FIELD, message, hint)
    if route == COMPLETIONS:
        hint = f'Send "messages" to {CHAT}, or set "apply_chat_template" in a native job.'
        return refuse(Code.UNSUPPORTED_FIELD, f"{quote(name)} applies to a chat only.", hint)
    message = f"{route} has nothing like {quote(name)}, so it would have no effect."
    return refuse(Code.UNSUPPORTED_FIELD, message, f"Leave it out, or use {CHAT}.")
