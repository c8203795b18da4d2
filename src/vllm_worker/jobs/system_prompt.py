"""Moves a system prompt that is given as a field to the place where the route reads one."""

from collections.abc import Container

from vllm_worker.jobs.request import Json
from vllm_worker.jobs.spellings import SYSTEM_PROMPT, meaning_of, snake_case
from vllm_worker.jobs.values import as_type
from vllm_worker.limits import JobLimits

_OWN_FIELDS = ("system", "instructions")  # of Anthropic's API, and of the Responses API


def take_system_prompt(fields: Json, known: Container[str] = ()) -> str:
    """Removes the system prompt from `fields` and returns it. Fields in `known` are left alone."""
    texts = []
    for name, value in list(fields.items()):
        if name in known or value is None or meaning_of(name) != SYSTEM_PROMPT:
            continue
        # A "system" that is not text is probably the caller's own data.
        if isinstance(value, str) or snake_case(name) == SYSTEM_PROMPT:
            texts.append(as_type(name, fields.pop(name), {"string"}))
    return "\n\n".join(filter(None, dict.fromkeys(texts)))


def place_system_prompt(body: Json, known: Container[str], limits: JobLimits) -> None:
    """On a route that has no place for a system prompt, the field is left unchanged."""
    own = next((name for name in _OWN_FIELDS if name in known), None)
    messages = body.get("messages") if "messages" in known else None
    text = take_system_prompt(body, known) if own or messages else ""
    if not text:
        return
    if own:
        body[own] = _before(body.get(own), text)
    elif isinstance(messages, list) and isinstance(messages[0], list):
        limits.check("max_job_bytes", len(messages) * len(text), "bytes of system prompts")
        body["messages"] = [with_system_prompt(chat, text) for chat in messages]
    else:
        body["messages"] = with_system_prompt(messages, text)


def with_system_prompt(messages: object, text: str) -> object:
    """Returns the messages with `text` as their system prompt.

    If the chat has one already, the two are joined, because many templates read only the first.
    """
    if not (text and isinstance(messages, list)):
        return messages
    first = messages[0] if messages else None
    if isinstance(first, dict) and first.get("role") in ("system", "developer"):
        return [first | {"content": _before(first.get("content"), text)}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _before(content: object, text: str) -> object:
    if not content:
        return text
    if isinstance(content, list):
        return [{"type": "text", "text": text}, *content]
    if isinstance(content, str) and not content.startswith(text):
        return f"{text}\n\n{content}"
    return content  # it has the text already, or is of a type that vLLM refuses
