"""Which constraints are compiled on trial, and what each end of a trial means. No engine runs."""

import asyncio
import json
import os
import signal
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from testbed.harness import wait_for
from vllm_worker.engine.call import current_call
from vllm_worker.engine.front import grammars
from vllm_worker.limits import JobLimits

PASSES, HANGS = "exit 0", "exec sleep 60"
REGEX = {"regex": "a+"}


def killed_by(number):
    return f"ulimit -c 0; kill -{int(number)} $$"


def new_call():
    return mock.Mock(request=SimpleNamespace(path="/v1/completions"))


class Trials:
    """Each child runs the next of `scripts` in place of the compiler."""

    def __init__(self, monkeypatch, *scripts, **limits):
        llm = mock.Mock()
        llm.vllm_config.structured_outputs_config.backend = "auto"
        self._checker = grammars.GrammarTrials(llm, JobLimits(**limits))
        self._checker._backend = None
        self.children = []

        def start_the_next_script():
            script = scripts[len(self.children)]
            self.children.append(os.posix_spawn("/bin/sh", ["sh", "-c", script], os.environ))
            return self.children[-1]

        monkeypatch.setattr(grammars.os, "fork", start_the_next_script)

    async def check(self, call, constraint=REGEX):
        from vllm.sampling_params import StructuredOutputsParams

        current_call.set(call)
        await self._checker.check(StructuredOutputsParams(**constraint))

    def codes(self, *calls, constraint=REGEX):
        async def together():
            checks = (self.check(call, constraint) for call in calls)
            return await asyncio.gather(*checks, return_exceptions=True)

        self.errors = asyncio.run(together())
        return [error and error.code for error in self.errors]


@pytest.mark.parametrize(
    ("end", "code"), [(signal.SIGSEGV, "invalid_request"), (signal.SIGVTALRM, "limit_exceeded")]
)
def test_a_pass_is_remembered_and_a_refusal_only_for_its_job(monkeypatch, end, code):
    trials, alice = Trials(monkeypatch, killed_by(end), PASSES), new_call()
    assert trials.codes(alice, alice) == [code, code]
    assert trials.codes(alice) == [code]
    assert trials.codes(new_call()) == trials.codes(new_call()) == [None]
    assert len(trials.children) == 2


def test_a_trial_that_is_killed_twice_may_be_sent_again(monkeypatch):
    trials = Trials(monkeypatch, *[killed_by(signal.SIGKILL)] * 3, PASSES)
    assert trials.codes(new_call()) == ["host_fault"]
    assert trials.codes(new_call()) == [None]


def test_a_trial_that_takes_too_long_is_ended(monkeypatch):
    trials = Trials(monkeypatch, HANGS, max_grammar_seconds=0.05)
    assert trials.codes(new_call()) == ["limit_exceeded"]
    assert "MAX_GRAMMAR_SECONDS" in trials.errors[0].message
    wait_for(lambda: not psutil.pid_exists(trials.children[0]))


@pytest.mark.parametrize(
    ("constraint", "children"),
    [
        ({"json": {"type": "object", "properties": {"a": {"type": "string"}}}}, 0),
        ({"choice": ["yes", "no"]}, 0),
        ({"json": {"type": "array", "maxItems": 10**6}}, 1),
        ({"json": {"enum": ["a" * 3000]}}, 1),
        ({"grammar": 'root ::= "a"'}, 1),
    ],
)
def test_only_a_constraint_that_may_be_costly_gets_a_trial(monkeypatch, constraint, children):
    trials = Trials(monkeypatch, PASSES)
    assert trials.codes(new_call(), constraint=constraint) == [None]
    assert len(trials.children) == children


def test_properties_are_counted_at_every_depth_before_any_trial(monkeypatch):
    inner = {"properties": {f"p{number}": {"type": "null"} for number in range(200)}}
    schema = {"json": json.dumps({"properties": {"a": inner, "b": inner}})}
    refusing = Trials(monkeypatch, max_schema_properties=401)
    assert refusing.codes(new_call(), constraint=schema) == ["limit_exceeded"]
    assert "402 properties" in refusing.errors[0].message
    taking = Trials(monkeypatch, PASSES, max_schema_properties=402)
    assert taking.codes(new_call(), constraint=schema) == [None]


def test_a_waiting_job_takes_over_the_trial_of_one_that_was_cancelled(monkeypatch):
    trials = Trials(monkeypatch, HANGS, PASSES)

    async def main():
        first, second = (asyncio.create_task(trials.check(new_call())) for _ in range(2))
        while not trials.children:
            await asyncio.sleep(0.01)
        first.cancel()
        await second

    asyncio.run(main())
    assert len(trials.children) == 2
