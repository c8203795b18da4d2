"""A job's final result: its outputs in the same shape, without the repetition of a stream."""

import json
from typing import Any

import msgspec

from vllm_worker.jobs import size_limits
from vllm_worker.jobs.batch import batch_output
from vllm_worker.jobs.event_log import EventLog
from vllm_worker.jobs.request import Json, Output
from vllm_worker.jobs.token_stream import extend

_encode = msgspec.json.encode
_USUAL_KEYS = frozenset({"tokens", "finish_reason"})


class Aggregate:
    def __init__(self, *, merge: bool = True) -> None:
        """`merge` is for the engine's own outputs, the first of which shows the kind of job."""
        self._log: Any = None if merge else _PlainLog()

    def add(self, output: Output) -> None:
        """Raises WorkerError as soon as the result no longer fits the platform's limit."""
        if self._log is None:
            self._log = _log_for(output)
        self._log.add(output)
        if self._log.size > size_limits.MAX_RESULT_BYTES:
            raise size_limits.result_too_large()

    def outputs(self) -> list[Output]:
        return self._log.outputs() if self._log else []


class _PlainLog:
    def __init__(self) -> None:
        self._outputs: list[Output] = []
        self.size = 0

    def add(self, output: Output) -> None:
        self._outputs.append(output)
        self.size += _size_of(output)

    def outputs(self) -> list[Output]:
        return list(self._outputs)


def _size_of(output: Output) -> int:
    try:
        return len(_encode(output))
    except UnicodeError:  # a handler cut its text in the middle of a surrogate pair
        return len(json.dumps(output))


class _BatchLog(_PlainLog):
    def outputs(self) -> list[Output]:
        chunks: list[Any] = self._outputs
        return [batch_output([result for chunk in chunks for result in chunk["results"]])]


class _TokenLog:
    """One output in the `tokens` shape, with each choice's text as one string."""

    def __init__(self) -> None:
        self._choices: list[Json] = []
        self._last: Json = {}
        self.size = 0

    def add(self, output: Json) -> None:
        self._last |= output
        while len(self._choices) < len(output["choices"]):
            self._choices.append({"tokens": [], "finish_reason": None})
            self.size += 160  # a choice's keys and finish reason
        for index, choice in enumerate(output["choices"]):
            merged = self._choices[index]
            merged["finish_reason"] = choice["finish_reason"]
            if text := "".join(choice["tokens"]):
                merged["tokens"].append(text)
                self.size += len(_encode(text)) - len('""')
            if len(choice) > len(_USUAL_KEYS):
                for name in choice.keys() - _USUAL_KEYS:
                    extend(merged, name, choice[name])
                    self.size += len(_encode(choice[name]))

    def outputs(self) -> list[Output]:
        choices = [choice | {"tokens": ["".join(choice["tokens"])]} for choice in self._choices]
        return [self._last | {"choices": choices}]


def _log_for(first: Any) -> "_TokenLog | EventLog | _PlainLog":
    if isinstance(first, list):
        return EventLog(as_text=False)
    if isinstance(first, str):
        is_sse = first.startswith(("data: ", "event: ", ": "))
        return EventLog(as_text=True) if is_sse else _PlainLog()
    if first.keys() == {"results", "failed", "usage"}:
        return _BatchLog()
    is_native = first.keys() - {"failure", "warnings"} == {"choices", "usage"}
    return _TokenLog() if is_native else _PlainLog()
