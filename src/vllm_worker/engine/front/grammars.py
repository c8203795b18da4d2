"""Compiles each new schema or grammar in a child process, before the engine gets it.

In the engine, a grammar that takes hours to compile cannot be stopped, and one that crashes the
compiler ends every job. A child process can be killed. A pass is remembered for all jobs. A refusal
is remembered only for its own job, because it may be due to a busy moment.
"""

import asyncio
import contextlib
import functools
import hashlib
import json
import os
import re
import signal
import weakref
from collections import OrderedDict
from typing import NoReturn, Protocol

import psutil

from vllm_worker.codes import Code
from vllm_worker.engine.call import current_call
from vllm_worker.engine.front.protocols import Llm
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.limits import JobLimits, exceeded

# vLLM validates a constraint again on the event loop that all jobs share, so that must be quick.
_VALIDATION_SECONDS = 0.5
_MOST_BYTES = 2**30
_AT_ONCE = 4
_REMEMBERED = 1024
_POLL_SECONDS = 0.005
_SMALL = 2000
# Without these, a small schema makes a small grammar.
_MAY_MULTIPLY = re.compile(r'"(\$ref|pattern\w*|format|allOf|(min|max)[A-Z]\w*|multipleOf)"')
_TOO_SLOW = signal.SIGVTALRM
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)

Refusals = dict[bytes, WorkerError]


class _Compiler(Protocol):
    def compile_grammar(self, kind: object, text: str, /) -> object: ...


class GrammarTrials:
    def __init__(self, llm: Llm, limits: JobLimits) -> None:
        self._llm, self._limits = llm, limits
        self._is_on = llm.vllm_config.structured_outputs_config.backend in ("auto", "xgrammar")
        self._passed: OrderedDict[bytes, None] = OrderedDict()
        self._refusals: weakref.WeakKeyDictionary[object, Refusals] = weakref.WeakKeyDictionary()
        self._running: dict[bytes, asyncio.Future[WorkerError | None]] = {}
        self._places = asyncio.Semaphore(_AT_ONCE)

    async def check(self, constraint: object) -> None:
        from vllm.v1.structured_output.request import get_structured_output_key

        try:
            kind, text = get_structured_output_key(constraint)
        except ValueError:
            return  # vLLM will say so
        is_schema = kind.name in ("JSON", "JSON_OBJECT") and not _MAY_MULTIPLY.search(text)
        if len(text) < _SMALL and (is_schema or kind.name == "CHOICE"):
            return
        key = hashlib.sha256(f"{kind.name} {text}".encode()).digest()
        if key in self._passed:
            self._passed.move_to_end(key)
            return
        call = current_call.get()
        refusals = self._refusals.setdefault(call.job, {}) if call else {}
        schema = text if kind.name in ("JSON", "STRUCTURAL_TAG") else ""
        verdict = refusals.get(key) or await self._shared_trial(key, constraint, schema)
        if verdict:
            refusals[key] = verdict
            raise verdict.copy()

    async def _shared_trial(
        self, key: bytes, constraint: object, schema: str
    ) -> WorkerError | None:
        """Calls that bring the same constraint at the same time share one trial."""
        while running := self._running.get(key):
            await asyncio.wait([running])
            if not running.cancelled():
                return running.result()
        outcome = self._running[key] = asyncio.get_running_loop().create_future()
        try:
            if schema:
                size = _properties(schema)
                self._limits.check("max_schema_properties", size, "properties in its schema")
            async with self._places:
                verdict = await self._trial(constraint) if self._is_on else None
                if verdict and verdict.blame is Blame.HOST:
                    verdict = await self._trial(constraint)
            outcome.set_result(verdict)
        finally:
            self._running.pop(key).cancel()  # if this job has left, a waiting one takes over
        if verdict is None:
            self._passed[key] = None
            if len(self._passed) > _REMEMBERED:
                self._passed.popitem(last=False)
        return verdict

    @functools.cached_property
    def _backend(self) -> _Compiler:
        from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

        config = self._llm.vllm_config
        tokenizer, size = self._llm.renderer.tokenizer, config.model_config.get_vocab_size()
        backend: _Compiler = XgrammarBackend(config, tokenizer, size)
        return backend

    async def _trial(self, constraint: object) -> WorkerError | None:
        backend = await asyncio.to_thread(lambda: self._backend)
        try:
            pid = os.fork()
        except OSError as error:
            return _unchecked(str(error.strerror))
        if pid == 0:
            _compile_and_exit(backend, constraint)
        child, most = psutil.Process(pid), self._limits.max_grammar_seconds
        try:
            room = psutil.Process().memory_info().rss + _MOST_BYTES
            # Polls are counted, not timed, so that a paused worker does not use up the limit.
            for _ in range(round(most / _POLL_SECONDS)):
                await asyncio.sleep(_POLL_SECONDS)
                ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                if ended:
                    return _verdict(ended)
                if child.memory_info().rss > room:
                    return _too_complex("takes over 1 GB to compile")
            return exceeded("The constraint takes too long to compile", most, "MAX_GRAMMAR_SECONDS")
        finally:
            os.kill(pid, signal.SIGKILL)
            asyncio.get_running_loop().run_in_executor(None, os.waitpid, pid, 0)


def _compile_and_exit(backend: _Compiler, constraint: object) -> NoReturn:
    try:
        from vllm.sampling_params import SamplingParams
        from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar
        from vllm.v1.structured_output.request import get_structured_output_key

        os.closerange(0, os.sysconf("SC_OPEN_MAX"))
        os.nice(10)
        signal.setitimer(signal.ITIMER_VIRTUAL, _VALIDATION_SECONDS)
        params = SamplingParams(structured_outputs=constraint)
        validate_xgrammar_grammar(params)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        backend.compile_grammar(*get_structured_output_key(params.structured_outputs))
    finally:
        os._exit(0)  # vLLM itself refuses a constraint that is only invalid, with its own message


def _verdict(ended: os.waitid_result) -> WorkerError | None:
    if ended.si_code == os.CLD_EXITED:
        return None
    if ended.si_status == _TOO_SLOW:
        return _too_complex(f"takes over {_VALIDATION_SECONDS} s to read")
    if ended.si_status not in _CRASHES:
        return _unchecked("its trial was killed")
    return WorkerError(Code.INVALID_REQUEST, "The constraint crashes its compiler.", "Simplify it.")


def _unchecked(cause: str) -> WorkerError:
    message = f"The constraint could not be checked: {cause}."
    return WorkerError(Code.HOST_FAULT, message, "Send the job again.", Blame.HOST)


def _too_complex(what: str) -> WorkerError:
    hint = "Use fewer optional properties, choices and repeat counts."
    return WorkerError(Code.LIMIT_EXCEEDED, f"The constraint {what}, which is the limit.", hint)


def _properties(schema: str) -> int:
    """The number of properties in a JSON schema, at all depths."""
    count = 0

    def note(members: dict[str, object]) -> int:
        nonlocal count
        size = members.get("properties")
        if isinstance(size, _Size):
            count += size
        return _Size(len(members))

    with contextlib.suppress(ValueError, RecursionError):
        json.loads(schema, object_hook=note)
    return count


class _Size(int):
    """Stands for an object with this many members."""
