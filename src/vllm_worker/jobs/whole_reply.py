"""Converts a reply that is not streamed into the job's single output."""

import msgspec

from vllm_worker.codes import Code
from vllm_worker.jobs import engine_errors
from vllm_worker.jobs.refusals import refuse
from vllm_worker.jobs.request import JobContext, Json, Output, Request

Usage = tuple[int, int]


def whole_output(body: bytes, content_type: str, request: Request, context: JobContext) -> Output:
    if content_type.startswith("text/") or not content_type:
        # /health and /ping answer with a status alone.
        return body.decode(errors="replace") or {"status": "ok"}
    if "json" not in content_type:
        raise refuse(
            Code.UNSUPPORTED_FIELD,
            "The reply is binary, and a job's output must be JSON.",
            'Set "encoding_format" to "float" or "base64".',
        )
    try:
        reply = msgspec.json.decode(body)
    except (ValueError, msgspec.DecodeError):
        raise engine_errors.cut_short() from None
    if not isinstance(reply, dict):
        return {"result": reply}
    if reply.get("error"):
        raise engine_errors.from_reply(200, body, context)
    if any(choice.get("finish_reason") == "abort" for choice in reply.get("choices", ())):
        raise engine_errors.cut_short()
    if request.native:
        _add_native_keys(reply, request)
    if request.warnings:
        reply["warnings"] = list(request.warnings)
    return reply


def _add_native_keys(reply: Json, request: Request) -> None:
    for choice in reply.get("choices", ()):
        text = choice["message"].get("content") if "message" in choice else choice.get("text")
        choice["tokens"] = [text or ""]
        if request.adds_text:
            choice["text"] = text or ""
    usage = read_usage(reply)
    if usage:
        reply["usage"]["input"], reply["usage"]["output"] = usage


def read_usage(reply: object) -> Usage | None:
    """Returns the input and output token counts of an OpenAI, Responses or Anthropic reply."""
    usage = reply.get("usage") if isinstance(reply, dict) else None
    if not isinstance(usage, dict):
        return None
    return (
        usage.get("prompt_tokens") or usage.get("input_tokens") or 0,
        usage.get("completion_tokens") or usage.get("output_tokens") or 0,
    )
