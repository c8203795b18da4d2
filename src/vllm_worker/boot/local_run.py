"""`python handler.py --test_input`: one real job, with no platform."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any, TextIO

from vllm_worker.boot import job_log
from vllm_worker.boot.attempts import exit_on_stop_signal, start_worker
from vllm_worker.boot.start import Starter
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.jobs import Aggregate
from vllm_worker.logs import mask_secrets
from vllm_worker.text import decode_text

DEFAULT_FILE = "test_input.json"
_EXAMPLE = """python handler.py --test_input '{"input": {"prompt": "Hello"}}'"""


def read_job(argument: str) -> dict[str, Any]:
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
    return WorkerError("invalid_test_input", message, f"For example: {_EXAMPLE}", Blame.REQUEST)


def generated_text(output: Any) -> str:
    """The first choice's text in an output of any shape, for a person to watch."""
    if isinstance(output, str):
        events = [line[5:] for line in output.split("\n") if line.startswith("data: {")]
        try:
            return generated_text([json.loads(event) for event in events])
        except ValueError:  # a slice of an event too large for one output
            return ""
    if isinstance(output, list):
        return "".join(map(generated_text, output))
    choices = output.get("choices") if isinstance(output, dict) else None
    if not choices or choices[0].get("index", 0) != 0:
        return ""
    choice = choices[0]
    message = choice.get("delta") or choice.get("message") or {}
    return "".join(choice.get("tokens") or [choice.get("text") or message.get("content") or ""])


async def run_locally(argument: str) -> int:
    exit_on_stop_signal(1)
    stdout = _reserve_stdout()
    result: dict[str, Any]
    try:
        result = {"status": "COMPLETED", "output": await _run(read_job(argument))}
    except WorkerError as error:
        print(mask_secrets(str(error)), file=sys.stderr)
        result = {"status": "FAILED", "error": error.to_json()}
    print(json.dumps(result, indent=2, ensure_ascii=False), file=stdout, flush=True)
    return int("error" in result)


def _reserve_stdout() -> TextIO:
    """vLLM and its children log to stdout, which must hold the result alone."""
    sys.stdout.flush()
    stdout = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
    os.dup2(2, 1)
    return stdout


async def _run(job: dict[str, Any]) -> list[Any]:
    worker = await start_worker(Starter(), retry_delays=())
    aggregate = Aggregate()
    # The job's log line would land in the middle of the text, and the result says the same.
    job_log.logger.disabled = True
    print(file=sys.stderr)
    try:
        async with contextlib.aclosing(worker.run_job(job)) as outputs:
            async for output in outputs:
                print(generated_text(output), end="", file=sys.stderr, flush=True)
                aggregate.add(output)
    finally:
        print("\n", file=sys.stderr)
    return aggregate.outputs()
