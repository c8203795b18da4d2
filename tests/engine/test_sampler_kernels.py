"""Top-k and top-p while their kernels are being compiled. The rehearsal runs the real ones."""

import functools
import math
import sys

import pytest
import torch
from triton import knobs

from testbed.harness import wait_for
from vllm_worker.engine.kernels.side_compiler import SideCompiler
from vllm_worker.engine.patches import sampler_kernels
from vllm_worker.engine.patches.sampler_kernels import PatientFilter, by_sorting

ECHO = "import sys\nfor line in sys.stdin: print('compiled', flush=True)"


class Compiler:
    def __init__(self):
        self.begun, self.is_slow, self.waits = [], True, 0

    def begin(self, specialization):
        self.begun.append(specialization)

    def has_ended(self, *, waits):
        self.waits += waits
        return waits or not (self.begun and self.is_slow)


def two_kernels(logits, k, p):
    """Each changes the logits in place, as vLLM's do, and is new to Triton."""
    for name in ("first", "second"):
        if knobs.runtime.jit_cache_hook:
            knobs.runtime.jit_cache_hook(compile={"specialization_data": name}, key=name)
        logits += 1
    return logits


@pytest.fixture
def method(monkeypatch):
    monkeypatch.setattr(sampler_kernels, "CALLS_BEFORE_COMPILING", 2)
    monkeypatch.setattr(sampler_kernels, "CALLS_FOR_A_KERNEL", 3)
    monkeypatch.setattr(sampler_kernels, "has_other_ranks", lambda: False)
    monkeypatch.setattr(sampler_kernels, "by_sorting", lambda logits, k, p: logits - 1)
    names = {-1: "sorted", 2: "kernels"}
    return lambda patient: names[patient(torch.zeros(1, 4), None, torch.ones(1))[0, 0].item()]


def test_jobs_are_sorted_until_every_kernel_is_compiled_and_never_filtered_twice(method):
    compiler = Compiler()
    patient = PatientFilter(two_kernels, compiler)
    assert [method(patient), method(patient), *compiler.begun] == ["sorted"] * 2
    assert [method(patient) for _ in range(5)] == ["sorted"] * 5
    assert compiler.begun == ["first"]
    compiler.is_slow = False
    assert [method(patient) for _ in range(3)] == ["sorted", "kernels", "kernels"]
    assert (compiler.begun, compiler.waits) == (["first", "second"], 0)
    assert knobs.runtime.jit_cache_hook is None


@pytest.mark.parametrize("is_slow", [True, False])
def test_ranks_change_method_at_the_same_step_however_long_they_compile(
    method, monkeypatch, is_slow
):
    monkeypatch.setattr(sampler_kernels, "has_other_ranks", lambda: True)
    compiler = Compiler()
    compiler.is_slow = is_slow
    patient = PatientFilter(two_kernels, compiler)
    assert [method(patient) for _ in range(12)] == ["sorted"] * 10 + ["kernels"] * 2


def test_vllms_hints_reach_its_kernels_and_may_call_for_another_one(method):
    def kernels(logits, k, p, has_topp_only_rows):
        return two_kernels(logits, k, p) if has_topp_only_rows else logits + 2

    compiler = Compiler()
    patient = PatientFilter(kernels, compiler)
    plain = functools.partial(patient, has_topp_only_rows=False)
    assert [method(plain) for _ in range(4)] == ["sorted"] * 2 + ["kernels"] * 2
    assert method(functools.partial(patient, has_topp_only_rows=True)) == "sorted"
    assert compiler.begun == ["first"]


@pytest.mark.engine
def test_sorting_in_parts_keeps_the_right_tokens(monkeypatch):
    monkeypatch.setattr(sampler_kernels, "_SORTED_LOGITS", 8)
    logits = torch.tensor([[0.1, 0.5, 0.15, 0.25]] * 5).log()
    k, p = torch.tensor([1, 2, 4, 99, 3]), torch.tensor([1, 1, 0.8, 1, 0.5])
    kept = (by_sorting(logits, k, p) > -math.inf).int().tolist()
    assert kept == [[0, 1, 0, 0], [0, 1, 0, 1], [0, 1, 1, 1], [1, 1, 1, 1], [0, 1, 0, 0]]


def test_a_compiler_that_dies_is_reported_and_started_again(caplog):
    compiler = SideCompiler([sys.executable, "-c", ECHO])
    compiler.begin("first")
    wait_for(compiler.has_ended)
    compiler._process.kill()
    compiler._process.wait()
    compiler.begin("second")
    assert compiler.has_ended(waits=True)
    assert caplog.text == ""
    compiler._process.kill()

    compiler = SideCompiler([sys.executable, "-c", "raise SystemExit(3)"])
    compiler.begin("first")
    wait_for(compiler.has_ended)
    assert "ended with status 3" in caplog.text
