import os

import pytest

from vllm_worker.errors import Blame, WorkerError
from vllm_worker.system.child_process import Child, ModuleFailed, ModuleInterrupted, run_module


def report_twice(report):
    report(os.getpid())
    report("second")


def raise_ours(report):
    raise WorkerError("model_not_found", "It is gone.")


def raise_another(report):
    raise KeyError("private")


def die(report):
    os._exit(7)


def test_reports_come_in_order_from_another_process():
    child = Child("counts", report_twice)
    assert child.receive() == child.pid != os.getpid()
    assert child.result() == "second"


@pytest.mark.parametrize(
    ("work", "message", "blame"),
    [
        (raise_ours, "It is gone.", Blame.REQUEST),
        (raise_another, "The process that counts failed with KeyError.", Blame.HOST),
        (die, "The process that counts exited with status 7.", Blame.HOST),
    ],
)
def test_a_childs_failure_is_raised_here(work, message, blame):
    with pytest.raises(WorkerError) as caught:
        Child("counts", work).result()
    assert (caught.value.message, caught.value.blame) == (message, blame)


def run_text(folder, text, **options):
    (folder / "program.py").write_text(f"import os, signal, sys\n{text}")
    return run_module("program", b"asked", variables={"PYTHONPATH": str(folder)}, **options)


def test_a_module_answers_whatever_the_working_folder_holds(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    (tmp_path / "here/program.py").write_text("print('the wrong one')")
    monkeypatch.chdir(tmp_path / "here")
    assert run_text(tmp_path, "print(sys.stdin.read().upper())") == b"ASKED\n"


@pytest.mark.parametrize(
    ("text", "timeout", "kind", "cause"),
    [
        ("raise ValueError('no')", None, ModuleFailed, "ValueError: no"),
        ("os.kill(os.getpid(), 9)", None, ModuleInterrupted, "was ended by signal 9"),
        ("signal.pause()", 0.1, ModuleInterrupted, "took over 0.1 s"),
    ],
)
def test_a_modules_failure_names_its_cause(tmp_path, text, timeout, kind, cause):
    with pytest.raises(ModuleFailed) as caught:
        run_text(tmp_path, text, timeout=timeout)
    assert (type(caught.value), str(caught.value)) == (kind, cause)
