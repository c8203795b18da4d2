"""A seeded soak on real vLLM: `python -m benchmarks.soak [--jobs 10000] [--seed 0]`.

Mixed jobs, a tenth cancelled and a tenth bad or heavy, run through kills, pauses and outages.
Exits with 1 unless every job ends in one final state, every COMPLETED job holds the text that its
prompt gives when run alone, no caller's mark shows to another or in the log, and memory stays flat.
"""

import argparse
import json
import os
import random
import signal
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import psutil

from benchmarks.callers import MarkedJob, marked_job, marks_in, next_turn
from testbed.harness import START_TIMEOUT, Endpoint, error_of, native_text
from testbed.heavy_jobs import as_text, history, schema, words
from testbed.real_models import small_model

CLIENTS = 40  # more than the worker's 30 slots, so a queue stands
SUBJECTS = ("rivers", "bread", "chess", "Mars", "owls", "glass", "jazz", "trains", "tea", "snow")
SHAPES = ("native prompt", "native chat", "openai prompt", "openai chat")
BAD_JOBS: tuple[Any, ...] = (
    None,
    "text",
    {"prompt": {"a": 1}},
    {"promt": "x"},
    {"messages": []},
    {"prompt": "x", "sampling_params": {"temprature": 1}},
    {"prompt": "x", "sampling_params": {"top_p": 7}, "stream": True},
    {"prompt": "x", "sampling_params": {"n": 1_000_000}},
    {"prompt": "word " * 3000},
    {"openai_route": "/v1/nothing"},
    {"openai_route": "/v1/completions", "openai_input": {"model": "other", "prompt": "x"}},
    {"openai_input": {"messages": [{"role": "user", "content": 5}]}},
)
# One bad job in five is one of these instead, as JSON text. True if it must be served.
HEAVY_JOBS: tuple[tuple[str | None, bool], ...] = (
    (None, False),
    ('{"prompt": ' + "[" * 1500 + "]" * 1500 + "}", False),
    ('{"prompt": "a", "seed": ' + "9" * 5000 + "}", False),
    *(
        (as_text(job), False)
        for job in (
            {"messages": [{"content": 5}] * 150_000},
            {"messages": [{"content": 5}] * 6000},
            {"prompt": [0.5] * 2_400_000},
            {"prompt": words(1_800_000)},
            {"prompt": [1234] * 2_000_000},
            schema(20_000),
            {"prompt": "a", "guided_json": {"$ref": "#"}},
            {"prompt": "a", "guided_grammar": "root ::= root"},
        )
    ),
    (as_text({"prompt": ["a"] * 200, "max_tokens": 1}), True),
    (as_text({"prompt": "a", "n": 256, "max_tokens": 1}), True),
    (as_text({"route": "/tokenize", "body": {"messages": history(5000)}}), True),
)
# (share of jobs sent, fault, seconds). The kills come early: memory is judged on the last worker.
FAULTS = (
    (0.05, "outage", 3),
    (0.10, "kill", 0),
    (0.20, "kill", 0),
    (0.28, "pause", 95),
    (0.35, "disconnect", 3),
    (0.45, "pause", 5),
    (0.55, "outage", 60),
    (0.80, "disconnect", 1),
)
MEMORY_GROWTH_LIMIT = 0.02


@dataclass(frozen=True)
class Question:
    subject: str
    chat: bool

    @property
    def tokens(self) -> int:
        return 3 + SUBJECTS.index(self.subject) % 6

    def job(self, openai: bool, stream: bool) -> dict[str, Any]:
        sampling = {"max_tokens": self.tokens, "temperature": 0}
        text: dict[str, Any] = {"prompt": f"One fact about {self.subject} is that"}
        if self.chat:
            # A short system message keeps the template from adding its long one.
            system = {"role": "system", "content": "Be brief."}
            text = {"messages": [system, {"role": "user", "content": f"Define {self.subject}."}]}
        if not openai:
            return {**text, "sampling_params": sampling, "stream": stream}
        route = "/v1/chat/completions" if self.chat else "/v1/completions"
        return {"openai_route": route, "openai_input": {**text, **sampling, "stream": stream}}


@dataclass
class Trial:
    job_input: Any
    question: Question | None = None  # None for a bad job
    cancel_after: float | None = None
    is_raw: bool = False
    must_be_served: bool = False
    marked: MarkedJob | None = None
    next_turn: Any = None  # its reply
    job_id: str = ""
    streamed: tuple[Any, ...] = ()
    first_final_state: str = ""


def plan(count: int, seed: int) -> list[Trial]:
    seeded = random.Random(seed)
    trials = []
    for index in range(count):
        if index % 50 == 0:
            text, served = seeded.choice(HEAVY_JOBS)
            trials.append(Trial(text, is_raw=True, must_be_served=served))
            continue
        if index % 10 == 0:
            trials.append(Trial(seeded.choice(BAD_JOBS)))
            continue
        if index % 10 in (2, 3):
            marked = marked_job(seeded)
            trials.append(Trial(marked.job_input, must_be_served=marked.is_served, marked=marked))
            continue
        shape = seeded.choice(SHAPES)
        question = Question(seeded.choice(SUBJECTS), chat="chat" in shape)
        job_input = question.job(openai="openai" in shape, stream=seeded.random() < 0.5)
        cancel_after = seeded.uniform(0, 3) if index % 10 == 1 else None
        trials.append(Trial(job_input, question, cancel_after))
    seeded.shuffle(trials)
    return trials


def text_of(trial: Trial, outputs: Any) -> str | None:
    """None for a stream that lacks its end."""
    if "openai_input" not in trial.job_input:
        return native_text(outputs)
    if not trial.job_input["openai_input"]["stream"]:
        parts = [output["choices"][0] for output in outputs]
    else:
        events = [event.removeprefix("data: ") for event in "".join(outputs).split("\n\n") if event]
        if events[-1:] != ["[DONE]"]:
            return None
        parts = [choice for event in events[:-1] for choice in json.loads(event)["choices"]]
    messages = (part.get("message") or part.get("delta") or part for part in parts)
    return "".join(message.get("content") or message.get("text") or "" for message in messages)


class Soak:
    def __init__(self, endpoint: Endpoint, longest_outage: float) -> None:
        self.endpoint = endpoint
        self.longest_outage = longest_outage
        self.memory: list[tuple[int, float, float]] = []  # pid, its MB, its whole tree's MB
        self.kills = 0
        self.expected = {
            question: native_text(endpoint.runsync(question.job(False, False))["output"])
            for question in (Question(name, chat) for name in SUBJECTS for chat in (False, True))
        }

    def run(self, trials: list[Trial]) -> None:
        faults = {round(share * len(trials)): (name, seconds) for share, name, seconds in FAULTS}
        with ThreadPoolExecutor(CLIENTS) as clients:
            futures = [clients.submit(self._play, trial) for trial in trials]
            for index, future in enumerate(futures):
                future.result()
                if index in faults:
                    print(f"job {index}: {faults[index][0]}", file=sys.stderr)
                    self._inflict(*faults[index])
                elif index % max(1, len(trials) // 100) == 0:
                    self._sample_memory()

    def _play(self, trial: Trial) -> None:
        endpoint = self.endpoint
        raw = trial.is_raw
        trial.job_id = (
            endpoint.run_raw(trial.job_input)[0] if raw else endpoint.run(trial.job_input)
        )
        if trial.cancel_after is not None:
            time.sleep(trial.cancel_after)
            self.endpoint.cancel(trial.job_id)
        trial.streamed = tuple(self.endpoint.stream(trial.job_id, START_TIMEOUT))
        reply = self.endpoint.status(trial.job_id)
        trial.first_final_state = reply["status"]
        if trial.marked and (job := next_turn(trial.marked, reply)):
            trial.next_turn = endpoint.wait(endpoint.run(job), START_TIMEOUT)

    def _inflict(self, fault: str, seconds: float) -> None:
        if fault == "pause":
            self.endpoint.worker_status()  # waits for a kill's replacement
            os.killpg(self.endpoint.worker.pid, signal.SIGSTOP)
            time.sleep(min(seconds, 2 * self.longest_outage))
            os.killpg(self.endpoint.worker.pid, signal.SIGCONT)
            return
        if fault != "kill":
            seconds = min(seconds, self.longest_outage)
            self.endpoint.outage(seconds, disconnect=fault == "disconnect")
            return
        self.endpoint.worker_status()  # waits for the previous kill's replacement
        family = psutil.Process(self.endpoint.worker.pid).children(recursive=True)
        max(family, key=lambda process: process.memory_info().rss).kill()
        self.kills += 1
        self.endpoint.wait_exit()

    def _sample_memory(self) -> None:
        if self.endpoint.worker.id not in self.endpoint.local.queue.workers:
            return  # still starting
        try:
            worker = psutil.Process(self.endpoint.worker.pid)
            family = [worker, *worker.children(recursive=True)]
            # Not PSS, which moves when unrelated processes map the same libraries.
            sizes = [process.memory_info().rss / 1e6 for process in family]
        except psutil.NoSuchProcess:
            return
        self.memory.append((worker.pid, sizes[0], sum(sizes)))

    def judge(self, trial: Trial) -> tuple[str, str | None]:
        """The job's outcome, and what is wrong with it."""
        job = self.endpoint.local.queue.jobs[trial.job_id]
        reply = job.describe()
        outcome = str(job.status)
        if outcome != trial.first_final_state or job.results_received > 1:
            return outcome, "ended more than once"
        own = {trial.marked.mark} if trial.marked else set()
        seen = marks_in([reply, trial.streamed, trial.next_turn])
        if seen - own:
            return outcome, f"shows the marks {sorted(seen - own)} of other callers"
        if outcome == "COMPLETED" and trial.marked and trial.marked.shows_mark and not seen:
            return outcome, "lacks its own mark"
        if outcome == "FAILED":
            if not reply["error"].startswith("{"):
                return outcome, reply["error"]
            error = error_of(reply)
            killed = error["code"] == "engine_died" and error["retryable"]
            refused = not (trial.question or trial.must_be_served or error["retryable"])
            sound = killed or (refused and error["code"] != "internal_error")
            return f"FAILED {error['code']}", None if sound else error["message"]
        if outcome == "CANCELLED" and trial.cancel_after is not None:
            return outcome, None
        if outcome == "COMPLETED" and trial.must_be_served:
            return outcome, None
        if outcome != "COMPLETED" or not trial.question:
            return outcome, "should not have ended so"
        # A reader of a job that was handed out again has seen the start of its text twice.
        views = [reply["output"], trial.streamed] if job.hand_outs == 1 else [reply["output"]]
        for outputs in views:
            if (text := text_of(trial, outputs)) != self.expected[trial.question]:
                return outcome, f"{text!r} is not {self.expected[trial.question]!r}"
        return outcome, None

    def memory_figures(self) -> dict[str, list[int]]:
        """Median MB over the second and the last quarter of the last worker's life."""
        life = [sample for sample in self.memory if sample[0] == self.endpoint.worker.pid]
        quarter = max(1, len(life) // 4)
        spans = (life[quarter : 2 * quarter], life[-quarter:])
        return {
            name: [round(statistics.median(sample[column] for sample in span)) for span in spans]
            for column, name in ((1, "worker"), (2, "tree"))
        }


def soak(count: int, seed: int, model: str) -> dict[str, Any]:
    trials = plan(count, seed)
    with Endpoint(restart=True, MODEL_NAME=model, REQUEST_TIMEOUT="90") as endpoint:
        # A trial run gets a shorter outage, in proportion.
        run = Soak(endpoint.wait_ready(), longest_outage=60 * count / 2000)
        started = time.monotonic()
        run.run(trials)
        seconds = round(time.monotonic() - started)
        verdicts = [run.judge(trial) for trial in trials]
        memory, log = run.memory_figures(), endpoint.log
    problems = [
        f"{json.dumps(trial.job_input)[:200]}: {outcome}: {problem}"
        for trial, (outcome, problem) in zip(trials, verdicts, strict=True)
        if problem
    ]
    problems += [f"the log has {line[:300]!r}" for line in log.splitlines() if marks_in(line)][:20]
    for name, (early, late) in memory.items():
        if late > early * (1 + MEMORY_GROWTH_LIMIT):
            problems.append(f"the {name}'s memory grew from {early} to {late} MB")
    exits = [worker.exit_code for worker in endpoint.workers]
    if exits != [1] * run.kills + [0] or any(worker.orphans for worker in endpoint.workers):
        problems.append(f"after {run.kills} kills the workers ended as {endpoint.workers}")
    return {
        "jobs": count,
        "seed": seed,
        "seconds": seconds,
        "outcomes": dict(Counter(outcome for outcome, _ in verdicts).most_common()),
        "marked_jobs": sum(trial.marked is not None for trial in trials),
        "handed_out_again": endpoint.local.queue.totals["retried"],
        "worker_exits": exits,
        "rss_mb_early_and_late": memory,
        "problems": problems,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000, help="200 or more")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="default: a one-layer model of random weights")
    arguments = parser.parse_args()
    if arguments.jobs < 200:
        parser.error("--jobs must be 200 or more, or the faults run into each other")
    report = soak(arguments.jobs, arguments.seed, arguments.model or small_model())
    print(json.dumps(report, indent=2))
    return int(bool(report["problems"]))


if __name__ == "__main__":
    sys.exit(main())
