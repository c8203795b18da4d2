"""`python handler.py --test_input`: one real job, with no platform."""

import contextlib
import json
import logging
import os
import sys
from pathlib import Path
from typing import TextIO

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.modes import outside_jobs
from vllm_worker.modes.lifetime import exit_on_stop_signal
from vllm_worker.privacy.tracebacks import LOCAL_RUN
from vllm_worker.runpod_queue import Result
from vllm_worker.serving.job_runner import JobRunner
from vllm_worker.serving.program import Program
from vllm_worker.startup.starter import Starter
from vllm_worker.system import environment
from vllm_worker.system.text import decode_text

DEFAULT_FILE = "test_input.json"
_EXAMPLE = """python handler.py --test_input '{"input": {"prompt": "Hello"}}'"""


def read_job(argument: str) -> dict[str, object]:
    """`argument` is a job in JSON, or the name of a file that holds one."""
    source, text = "--test_input", argument
    try:
        if not argument.lstrip().startswith(("{", "[", '"', "'")):
            source = argument
            text = decode_text(Path(argument).read_bytes())
        job = json.loads(text)
    except OSError as error:
        raise _bad_input(f"{source[:80]} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise _bad_input(f"{source} is not valid JSON: {error}.") from None
    if not isinstance(job, dict) or "input" not in job:
        raise _bad_input(f'{source} must be a JSON object with an "input" key.')
    return {"id": "local", **job}


def _bad_input(message: str) -> WorkerError:
    return WorkerError(Code.INVALID_TEST_INPUT, message, f"For example: {_EXAMPLE}", Blame.REQUEST)


def generated_text(output: object) -> str:
    """The first choice's text in an output of any shape, for a person to watch."""
    if isinstance(output, str):
        events = [line[5:] for line in output.split("\n") if line.startswith("data: {")]
        try:
            return generated_text([json.loads(event) for event in events])
        except ValueError:  # a slice of an event too large for one output
            return ""
    if isinstance(output, list):
        return "".join(map(generated_text, output))
    if not isinstance(output, dict):
        return ""
    try:
        choice = output["choices"][0]
        message = choice.get("delta") or choice.get("message") or {}
        text = "".join(choice.get("tokens") or [choice.get("text") or message.get("content") or ""])
    except (LookupError, TypeError, AttributeError):  # a user's handler yields what it likes
        return ""
    return text if choice.get("index", 0) == 0 else ""


async def run_locally(program: Program, argument: str) -> int:
    exit_on_stop_signal(1)
    environment.write({LOCAL_RUN: "1"})
    stdout = _reserve_stdout()
    result: dict[str, object]
    try:
        result = await _run(program, read_job(argument))
    except WorkerError as error:
        print(error, file=sys.stderr)
        result = {"status": "FAILED", "error": json.dumps(error.to_owners_dict())}
    print(
        json.dumps(result, indent=None if stdout.isatty() else 2, ensure_ascii=False),
        file=stdout,
        flush=True,
    )
    return int("error" in result)


def _reserve_stdout() -> TextIO:
    """vLLM and its children log to stdout, which must hold the result alone."""
    sys.stdout.flush()
    stdout = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
    os.dup2(2, 1)
    return stdout


async def _run(program: Program, job: dict[str, object]) -> dict[str, object]:
    starter = Starter(program)
    outside_jobs.share(starter)
    await starter.ready()
    # vLLM's throughput figures and the job's log line would land in the middle of the text.
    logging.getLogger("vllm.v1.metrics.loggers").setLevel(logging.WARNING)
    runner = JobRunner(starter.ready, program, logs_jobs=False)
    aggregate = runner.new_aggregate()
    print(file=sys.stderr)
    try:
        async with contextlib.aclosing(runner.run_job(job)) as outputs:
            async for output in outputs:
                if isinstance(output, Result):
                    if output.error:
                        return {"status": "FAILED", "error": output.error}
                    return {"status": "COMPLETED", "output": output.output}
                print(generated_text(output), end="", file=sys.stderr, flush=True)
                aggregate.add(output)
    finally:
        print("\n", file=sys.stderr)
    return {"status": "COMPLETED", "output": aggregate.outputs()}
