"""Builds a job's final result from its outputs.

The result has the same shape as the outputs. The pieces of a stream are joined, so that the result
stays within RunPod's size limit.
"""

import json
from typing import Protocol

import msgspec

from vllm_worker.jobs import size_limits
from vllm_worker.jobs.batch import batch_output
from vllm_worker.jobs.event_log import EventLog
from vllm_worker.jobs.request import Json, Output
from vllm_worker.jobs.token_stream import extend

_encode = msgspec.json.encode
_USUAL_KEYS = frozenset({"tokens", "finish_reason"})


class OutputLog(Protocol):
    """Collects the outputs of one kind of job. There is one class for each shape of output."""

    size: int  # an estimate of the result's size as JSON, in bytes

    def add(self, output: Output) -> None: ...
    def outputs(self) -> list[Output]: ...


class Aggregate:
    def __init__(self, *, merge: bool = True) -> None:
        """Set `merge` only for the stock handler. A custom handler's outputs are kept unchanged.

        The queue makes this object before the job is parsed, so the first output selects the log.
        """
        self._log: OutputLog | None = None if merge else _PlainLog()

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
    """Keeps every output as it is."""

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
    """Joins the chunks of a streamed batch into one output."""

    def outputs(self) -> list[Output]:
        chunks = [chunk for chunk in self._outputs if isinstance(chunk, dict)]
        return [batch_output([result for chunk in chunks for result in chunk["results"]])]


class _TokenLog:
    """Joins a native stream into one output, in which each choice's text is one string."""

    def __init__(self) -> None:
        self._choices: list[Json] = []
        self._last: Json = {}
        self.size = 0

    def add(self, output: Output) -> None:
        assert isinstance(output, dict)
        self._last |= output
        while len(self._choices) < len(output["choices"]):
            self._choices.append({"tokens": [], "finish_reason": None})
            self.size += 160  # a choice's keys and finish reason
        for index, choice in enumerate(output["choices"]):
            merged = self._choices[index]
            merged["finish_reason"] = choice["finish_reason"]
            text = "".join(choice["tokens"])
            if text:
                merged["tokens"].append(text)
                self.size += len(_encode(text)) - len('""')
            if len(choice) > len(_USUAL_KEYS):
                for name in choice.keys() - _USUAL_KEYS:
                    extend(merged, name, choice[name])
                    self.size += len(_encode(choice[name]))

    def outputs(self) -> list[Output]:
        choices = [choice | {"tokens": ["".join(choice["tokens"])]} for choice in self._choices]
        return [self._last | {"choices": choices}]


def _log_for(first: Output) -> OutputLog:
    if isinstance(first, bytes):
        return _PlainLog()
    if isinstance(first, list):
        return EventLog(as_text=False)
    if isinstance(first, str):
        is_sse = first.startswith(("data: ", "event: ", ": "))
        return EventLog(as_text=True) if is_sse else _PlainLog()
    if first.keys() == {"results", "failed", "usage"}:
        return _BatchLog()
    is_native = first.keys() - {"failure", "warnings"} == {"choices", "usage"}
    return _TokenLog() if is_native else _PlainLog()
