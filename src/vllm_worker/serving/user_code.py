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
from types import GeneratorType
from typing import TypeVar

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError, internal_error
from vllm_worker.privacy.addresses import owner_only
from vllm_worker.privacy.secrets import mask_secrets
from vllm_worker.privacy.tracebacks import is_local_run, safe_traceback
from vllm_worker.system.wording import shorten

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Threads are made only as needed, so MAX_CONCURRENCY is what bounds them.
_threads = ThreadPoolExecutor(4096, "handler")
_DONE = object()
_PACKAGE = str(Path(__file__).parents[1])
# An exception that comes out through this file, and is no WorkerError, is a bug of ours.
_API = f"{_PACKAGE}/api.py"


async def call(function: Callable[..., object], *arguments: object) -> object:
    """A plain function runs in a thread, where it holds up no other job."""
    result: object
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        result = function(*arguments)
    else:
        result = await _in_thread(function, *arguments)
    return await result if inspect.isawaitable(result) else result


def is_generator(function: Callable[..., object]) -> bool:
    candidates = (function, type(function).__call__, inspect.unwrap(function))
    return any(inspect.isasyncgenfunction(f) or inspect.isgeneratorfunction(f) for f in candidates)


def as_stream(result: object) -> AsyncGenerator[object, None] | None:
    if isinstance(result, GeneratorType):
        return _stepped(result)
    return result if isinstance(result, AsyncGenerator) else None


async def _stepped(generator: Generator[object, None, object]) -> AsyncGenerator[object, None]:
    try:
        while (output := await _in_thread(next, generator, _DONE)) is not _DONE:
            yield output
    finally:
        with contextlib.suppress(ValueError):  # it is in mid-step, and ends when it is collected
            await _in_thread(generator.close)


def _in_thread(function: Callable[..., T], *arguments: object) -> "asyncio.Future[T]":
    context, work = contextvars.copy_context(), functools.partial(_call_plain, function, arguments)
    return asyncio.get_running_loop().run_in_executor(_threads, context.run, work)


def _call_plain(function: Callable[..., T], arguments: tuple[object, ...]) -> T:
    try:
        return function(*arguments)
    except StopIteration as error:  # a future cannot carry it, and would never end
        raise RuntimeError("the function raised StopIteration") from error


@contextlib.contextmanager
def failing_the_job(job_id: object) -> Iterator[None]:
    """Turns a handler's exception into a WorkerError that quotes nothing of the prompt."""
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
        if any(frame.filename == _API for frame in traceback.extract_tb(error.__traceback__)):
            raise internal_error(error) from None
        message = f"The handler raised {_type_and_place(error)}."
        if is_local_run():
            traceback.print_exception(error)
            message += f" {_owners_text(error)}"
        else:
            logger.error("job %s: the handler failed\n%s", job_id, safe_traceback(error))
        hint = "Correct the handler or the job's input. The worker's log has the traceback."
        raise WorkerError(Code.HANDLER_ERROR, message, hint, Blame.REQUEST) from None


def failed_at_start(what: str, error: BaseException) -> WorkerError:
    # No job has reached this code, so the log gets all of its text.
    logger.error("%s failed\n%s", what, "".join(traceback.format_exception(error)).rstrip())
    hint = "Correct the handler's file. The worker's log has the traceback."
    text = str(error) if isinstance(error, WorkerError) else _owners_text(error)
    message = f"{what} raised {_type_and_place(error)}. {text}"
    return WorkerError(Code.HANDLER_FAILED, message, hint, Blame.DEPLOYMENT)


def as_json(output: object) -> object:
    """A copy in plain types, which is safe from what the handler does to its own value later."""
    try:
        return json.loads(json.dumps(output, allow_nan=False, default=_as_plain))
    except (TypeError, ValueError, RecursionError) as error:
        message = f"The handler's output is not JSON: {error}."
        hint = "Give only dicts, lists, text, finite numbers, True, False and None."
        raise WorkerError(Code.HANDLER_ERROR, message, hint, Blame.REQUEST) from None


def _as_plain(value: object) -> object:
    if not hasattr(value, "tolist"):  # which NumPy's and torch's numbers and arrays have
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return value.tolist()


def _type_and_place(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((_PACKAGE, "<frozen"))]
    place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place}"


def _owners_text(error: BaseException) -> str:
    return owner_only(shorten(mask_secrets(str(error)), 2000))
