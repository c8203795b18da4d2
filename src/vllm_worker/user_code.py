"""Calls the functions that a user gives `start`, and turns what they raise into coded errors."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import json
import logging
import traceback
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.engine.child_faults import abridge
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.logs import mask_secrets

logger = logging.getLogger(__name__)

# Threads are made only as needed, so MAX_CONCURRENCY is what bounds them.
_threads = ThreadPoolExecutor(4096, "handler")
_DONE = object()
_PACKAGE = str(Path(__file__).parent)


async def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """A plain function runs in a thread, where it holds up no other job."""
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        result = function(*arguments)
    else:
        result = await _in_thread(function, *arguments)
    return await result if inspect.isawaitable(result) else result


def is_generator(function: Callable[..., Any]) -> bool:
    candidates = (function, type(function).__call__, inspect.unwrap(function))
    return any(inspect.isasyncgenfunction(f) or inspect.isgeneratorfunction(f) for f in candidates)


def as_stream(result: Any) -> AsyncGenerator[Any, None] | None:
    if inspect.isgenerator(result):
        return _stepped(result)
    return result if isinstance(result, AsyncGenerator) else None


async def _stepped(generator: Generator[Any, Any, Any]) -> AsyncGenerator[Any, None]:
    try:
        while (output := await _in_thread(next, generator, _DONE)) is not _DONE:
            yield output
    finally:
        with contextlib.suppress(ValueError):  # it is in mid-step, and ends when it is collected
            await _in_thread(generator.close)


def _in_thread(function: Callable[..., Any], *arguments: Any) -> "asyncio.Future[Any]":
    in_context = functools.partial(contextvars.copy_context().run, _call_plain, function, arguments)
    return asyncio.get_running_loop().run_in_executor(_threads, in_context)


def _call_plain(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return function(*arguments)
    except StopIteration as error:  # a future cannot carry it, and would never end
        raise RuntimeError("the function raised StopIteration") from error


@contextlib.contextmanager
def failing_the_job(job_id: object) -> Iterator[None]:
    try:
        yield
    except (WorkerError, GeneratorExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        while isinstance(error, BaseExceptionGroup):  # from a TaskGroup
            error = error.exceptions[0]
        if isinstance(error, WorkerError):
            raise error from None
        # The exception's text may quote the prompt, so it goes to the caller and not to the log.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("job %s: the handler raised %s\n%s", job_id, type(error).__name__, frames)
        hint = "Correct the handler or the job's input. The worker's log has the traceback."
        message = f"The handler raised {_describe(error)}"
        raise WorkerError(Code.HANDLER_ERROR, message, hint, Blame.REQUEST) from None


def failed_at_start(what: str, error: BaseException) -> WorkerError:
    logger.error("%s failed", what, exc_info=error)
    hint = "Correct the handler's file. The worker's log has the traceback."
    message = f"{what} raised {_describe(error)}"
    return WorkerError(Code.HANDLER_FAILED, message, hint, Blame.DEPLOYMENT)


def as_json(output: Any) -> Any:
    """A copy in plain types, which is safe from what the handler does to its own value later."""
    try:
        return json.loads(json.dumps(output, allow_nan=False, default=_as_plain))
    except (TypeError, ValueError, RecursionError) as error:
        message = f"The handler's output is not JSON: {error}."
        hint = "Give only dicts, lists, text, finite numbers, True, False and None."
        raise WorkerError(Code.HANDLER_ERROR, message, hint, Blame.REQUEST) from None


def _as_plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # which NumPy's and torch's numbers and arrays have
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return value.tolist()


def _describe(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((_PACKAGE, "<frozen"))]
    place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place}: {abridge(mask_secrets(str(error)), 2000)}"
