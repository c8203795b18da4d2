"""Turns vLLM's error replies and error events into WorkerErrors with a code and a hint."""

import re

import msgspec

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.jobs.refusals import invalid, refuse
from vllm_worker.jobs.request import JobContext

_MAX_MESSAGE_CHARACTERS = 1500
NO_TOOL_PARSER = "tool-call-parser"
_RETRY = "Send the job again. If this repeats, see the worker's log."
# vLLM reports each validation fault as the repr of a dict.
_FAULT = re.compile(r"""'loc': (['"])(.*?)\1, 'msg': (['"])(.*?)\3(?:, '|\})""")
# Faults inside a message's content come as pydantic's own text.
_PYDANTIC_FAULT = re.compile(r"^(\S+)\n  (.*?) \[type=", re.MULTILINE)
_CLASS_NAME = re.compile(r"\.[A-Z]\w+")
_ECHOED_VALUE = re.compile(r" \(parameter=.*\)$", re.DOTALL)
_PYTHON_REPR = re.compile(r":? \{'.*|:? <_?[a-z][\w.]* object[^>]*>", re.DOTALL)
_TOO_LONG = re.compile(r"maximum (context|model) length|max_model_len|longer than the max", re.I)
_VLLM_LIMIT = re.compile(
    r"VLLM_MAX_|Maximum file size|exceeds (the )?max|nested too deeply|Too many bad words"
    r"|stop\S*: \w+ should have at most|At most \d+ \w+\(s\)|greater than max allowed",
    re.IGNORECASE,
)
_ADAPTER_REFUSED = re.compile(r"(The adapter \S.*? cannot be used: .*) Fix: (.*)", re.DOTALL)
_MEDIA_REFUSED = re.compile(r"not a public address|allowed-local-media-path|allowed domains")
_MEDIA_FAILED = re.compile(
    r"Failed to (fetch media|load image)|Cannot connect to host|identify image|, url='|data URL"
    r"|unsupported audio file|corrupted audio"
)


def from_reply(status: int, body: bytes, context: JobContext) -> WorkerError:
    """For an error event in a stream, pass 200 as `status`. The event has its own status."""
    try:
        detail: object = msgspec.json.decode(body)
    except (ValueError, msgspec.DecodeError):
        detail = body.decode(errors="replace")
    for wrapper in ("response", "error", "detail"):
        if isinstance(detail, dict) and detail.get(wrapper):
            detail = detail[wrapper]
    if isinstance(detail, dict):
        if status < 400 and isinstance(detail.get("code"), int):
            status = detail["code"]
        detail = detail.get("message")
    message = _readable(detail) if isinstance(detail, str) else ""
    error = _classify(status, message or f"vLLM gave no reason (status {status}).", context)
    status = status if status >= 400 else 500
    return error.copy(status=status)


def before_the_engine(error: WorkerError) -> WorkerError:
    """Blames the request for a 500 that vLLM gave before the request reached the engine.

    vLLM's front end failed on the input alone, so sending it again would not help.
    """
    if error.code != Code.ENGINE_ERROR or error.status != 500:
        return error
    message = f"vLLM cannot read this request: {error.message}"
    return invalid(message, "Correct the request; sent again as it is, it will fail again.")


def cut_short() -> WorkerError:
    message = "The engine's reply ended before it was complete."
    return WorkerError(Code.REPLY_CUT_SHORT, message, _RETRY, Blame.HOST)


def _readable(message: str) -> str:
    """Reduces vLLM's message to its cause, without tracebacks or echoes of the input."""
    message = message[:20_000].partition("Traceback (most recent call last)")[0]
    found = [(place, reason) for _, place, _, reason in _FAULT.findall(message)]
    faults = dict.fromkeys(
        f"{_field_path(place)}: {_ECHOED_VALUE.sub('', reason)}"
        for place, reason in found or _PYDANTIC_FAULT.findall(message)
    )
    if faults:
        message = "; ".join(list(faults)[:5])
    message = _PYTHON_REPR.sub("", message)
    return _ECHOED_VALUE.sub("", message).strip()[:_MAX_MESSAGE_CHARACTERS]


def _field_path(place: str) -> str:
    return _CLASS_NAME.sub("", place).removeprefix("body").lstrip(".") or "body"


def _classify(status: int, message: str, context: JobContext) -> WorkerError:
    if status == 404 and "model" in message:
        names = ", ".join(dict.fromkeys((context.served_model, *context.other_models)))
        return refuse(Code.UNKNOWN_MODEL, message, f'Leave "model" out, or use one of: {names}.')
    refusal = _ADAPTER_REFUSED.search(message)
    if refusal:  # on vLLM's own route for loading one
        return refuse(Code.ADAPTER_UNUSABLE, refusal[1], refusal[2])
    if _VLLM_LIMIT.search(message) and not _TOO_LONG.search(message):
        hint = "Send less at once. docs/jobs.md names the variable that raises each limit."
        return refuse(Code.LIMIT_EXCEEDED, message, hint)
    if _MEDIA_REFUSED.search(message):
        return refuse(
            Code.MEDIA_REFUSED,
            message,
            "Use a public URL or a base64 data: URL. The endpoint's owner can allow more with "
            "ALLOW_PRIVATE_MEDIA_URLS, ALLOWED_LOCAL_MEDIA_PATH or ALLOWED_MEDIA_DOMAINS.",
        )
    if _MEDIA_FAILED.search(message):
        hint = "Check that the URL serves the file, or send it as a base64 data: URL."
        return refuse(Code.MEDIA_UNREADABLE, message, hint)
    if "trust-request-chat-template" in message:
        hint = "Leave it out, or have the endpoint's owner set TRUST_REQUEST_CHAT_TEMPLATE=true."
        return refuse(Code.UNSUPPORTED_FIELD, "Jobs may not bring a chat template.", hint)
    if "provide a chat template" in message or (
        "chat template" in message and not context.has_chat_template
    ):
        return refuse(
            Code.NO_CHAT_TEMPLATE,
            f"{context.served_model} has no chat template, so it cannot take messages.",
            'Send a plain "prompt", or set CUSTOM_CHAT_TEMPLATE to a Jinja template or its path.',
        )
    if not (400 <= status < 500 or status == 501) or status == 429:
        return WorkerError(Code.ENGINE_ERROR, message, _RETRY, Blame.HOST)
    if _TOO_LONG.search(message):
        hint = "Shorten the prompt or lower max_tokens; the owner can raise MAX_MODEL_LEN."
        return refuse(Code.CONTEXT_TOO_LONG, message, hint)
    if NO_TOOL_PARSER in message and context.no_tools_because:
        return refuse(Code.UNSUPPORTED_FIELD, *context.no_tools_because)
    return invalid(message, "Correct the request; sent again as it is, it will fail again.")
