"""`vllm-worker batch`: runs a file of jobs on an endpoint, and goes on where it was stopped."""

import argparse
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from vllm_worker.client.batch_files import ResultFile, Row, Totals, open_results
from vllm_worker.client.batch_jobs import OpenJobs, RowSender
from vllm_worker.client.callers import QueueCaller, caller_for
from vllm_worker.client.endpoint_spec import invalid_option
from vllm_worker.client.lines import Line, read_lines
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.system import environment

SOME_FAILED = 3  # argparse exits with 2
_START_SECONDS = 3600
_USUAL_WORKERS, _USUAL_CONCURRENCY, _USUAL_TIMEOUT_MS = 3, 30, 600_000
_MOST_JOBS = 400  # RunPod limits how often an endpoint may be asked
_EPILOG = f"""example: vllm-worker batch chat in.jsonl out.jsonl

Run the same command again to go on after any interruption. It exits with 0 if every row
succeeded, with {SOME_FAILED} if some rows failed, and with 1 if it could not finish."""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-worker batch",
        description="Run each line of a file on an endpoint, and write the results in order.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("endpoint", help="its name, id or URL, or `local`")
    parser.add_argument("input", type=Path, help="rows in OpenAI's batch format, or job inputs")
    parser.add_argument("output", type=Path, help="results in OpenAI's batch format")
    parser.add_argument("--jobs", type=int, metavar="N", help="at once (default: as many as fit)")
    parser.add_argument("--one-by-one", action="store_true", help="send one row in each job")
    options = parser.parse_args(argv)
    if options.jobs is not None and not 1 <= options.jobs <= _MOST_JOBS:
        parser.error(f"--jobs must be from 1 to {_MOST_JOBS}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    count = _count_rows(options.input)
    with open_results(options.output) as results:
        lines = results.skip_done(read_lines(options.input))
        totals = results.totals
        try:
            if totals.rows < count:
                _run(options, lines, results, count)
        finally:
            print(
                f"{totals.rows:,} of {count:,} rows are done; {totals.failed:,} failed. "
                f"Tokens: {totals.input_tokens:,} in, {totals.output_tokens:,} out."
            )
            if totals.rows < count:
                print("Run the same command again to go on.")
    return SOME_FAILED if totals.failed else 0


def _count_rows(path: Path) -> int:
    lines = read_lines(path)
    first = next(lines, None)
    if first is None or first.text == "{" or first.text.startswith("["):
        problem = "is one JSON document" if first else "has no rows"
        hint = "Write one JSON object on each line. `jq -c '.[]'` makes that of a list."
        raise invalid_option(f"{path} {problem}.", hint)
    return 1 + sum(1 for _ in lines)


def _run(
    options: argparse.Namespace, lines: Iterator[Line], results: ResultFile, count: int
) -> None:
    caller = caller_for(options.endpoint, environment.read(), _START_SECONDS)
    if not isinstance(caller, QueueCaller):
        raise invalid_option("That endpoint has no queue.", "Use an endpoint with a queue.")
    jobs = OpenJobs(options.output.with_name(f".{options.output.name}.jobs"))
    jobs.cancel_all(caller)  # those of a command that was killed
    has_own_handler, concurrency = _ask_worker(caller)
    workers = (caller.endpoint.get("workers") or {}).get("max") or _USUAL_WORKERS
    # RunPod adds workers only while jobs wait, so a few more are sent than the workers can take.
    at_once = options.jobs or min(workers * (concurrency + 1), _MOST_JOBS)
    timeout = (caller.endpoint.get("timeout") or _USUAL_TIMEOUT_MS) / 1000
    # A handler's guardrails expect one input in each job.
    sender = RowSender(caller, jobs, timeout, one_by_one=options.one_by_one or has_own_handler)
    pending: deque[Future[list[Row]]] = deque()
    progress = _Progress(results.totals, count)
    with ThreadPoolExecutor(at_once) as pool:
        try:
            chunks = _chunks(lines, sender)
            while True:
                # Finished jobs wait for earlier ones, so the window is wider than the pool.
                while len(pending) < 2 * at_once and (chunk := next(chunks, None)):
                    pending.append(pool.submit(sender.finish, chunk))
                if not pending:
                    return
                while not wait([pending[0]], timeout=1).done:
                    progress.show()
                results.append(pending.popleft().result())
                progress.show()
        finally:
            sender.stop.set()
            jobs.cancel_all(caller)  # which also ends the threads' waits
            pool.shutdown(cancel_futures=True)
            jobs.cancel_all(caller)
            progress.end()


def _ask_worker(caller: QueueCaller) -> tuple[bool, int]:
    """Whether it has a handler of its own, and its MAX_CONCURRENCY. This waits for a cold start."""
    for tries_left in (2, 1, 0):
        try:
            match caller.route("/worker/status"):
                case {"load": {"max_concurrency": int(concurrency)}, **others}:
                    return others.get("has_own_handler") is not False, concurrency
            break
        except WorkerError as error:
            if error.status == 400 or error.code == Code.HANDLER_ERROR:  # its handler refused it
                break
            if (
                error.blame is not Blame.HOST
                or error.code == Code.REQUEST_TIMEOUT
                or not tries_left
            ):
                raise
    return True, _USUAL_CONCURRENCY


def _chunks(lines: Iterator[Line], sender: RowSender) -> Iterator[list[Row]]:
    chunk: list[Row] = []
    for line in lines:
        chunk.append(Row.of(line))
        if sender.is_full(chunk):
            yield chunk
            chunk = []
    if chunk:
        yield chunk


class _Progress:
    def __init__(self, totals: Totals, count: int) -> None:
        self._totals, self._count, self._before = totals, count, totals.rows
        self._started = self._shown = time.monotonic()
        self._period = 0.5 if sys.stderr.isatty() else 10
        self._end = "\x1b[K\r" if sys.stderr.isatty() else "\n"

    def show(self) -> None:
        now, rows = time.monotonic(), self._totals.rows
        if now - self._shown < self._period:
            return
        self._shown, speed = now, (rows - self._before) / (now - self._started)
        left = f", about {(self._count - rows) / speed / 60:,.0f} min left" if speed else ""
        line = f"{rows:,} of {self._count:,} rows, {self._totals.failed:,} failed{left}"
        print(line, end=self._end, file=sys.stderr, flush=True)

    def end(self) -> None:
        print(end=self._end.removesuffix("\n"), file=sys.stderr, flush=True)
