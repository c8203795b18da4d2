import pytest

from vllm_worker.engine.child_faults import Cause
from vllm_worker.engine.faults import explain_start_failure, root_cause
from vllm_worker.engine.versions import check_version
from vllm_worker.errors import Blame, WorkerError

HOST, DEPLOYMENT = Blame.HOST, Blame.DEPLOYMENT
POINTER = RuntimeError("Engine core initialization failed. See root cause above.")


@pytest.mark.parametrize(
    ("error", "code", "blame"),
    [
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "out_of_memory", HOST),
        (ValueError("No available memory for the cache blocks."), "out_of_memory", HOST),
        (ValueError("Free memory on startup is less than desired GPU"), "out_of_memory", HOST),
        (RuntimeError("Failed to infer device type"), "gpu_unavailable", HOST),
        (RuntimeError("CUDA error: an illegal memory access"), "gpu_unavailable", HOST),
        (RuntimeError("The NVIDIA driver on your system is too old"), "gpu_unavailable", HOST),
        (OSError(28, "No space left on device"), "host_fault", HOST),
        (OSError(5, "Input/output error"), "host_fault", HOST),
        (FileNotFoundError(2, "No such file"), "engine_start_failed", DEPLOYMENT),
        (OSError("Can't load tokenizer for '/m'"), "engine_start_failed", DEPLOYMENT),
        (
            ValueError("Model architectures ['X'] are not supported"),
            "unsupported_architecture",
            DEPLOYMENT,
        ),
        (
            ValueError("the estimated maximum model length is 768."),
            "max_model_len_too_large",
            DEPLOYMENT,
        ),
        (KeyError("invalid tool call parser: x"), "engine_start_failed", DEPLOYMENT),
    ],
)
def test_a_failure_is_blamed_on_whoever_can_cure_it(error, code, blame):
    explained = explain_start_failure(Cause.of(error))
    assert (explained.code, explained.blame) == (code, blame)
    assert str(error) in explained.message


def test_a_context_beyond_the_models_names_the_models_own():
    text = "max_model_len (9999) is greater than the derived max_model_len (n_positions=1024.0 or"
    assert "MAX_MODEL_LEN=1024 " in explain_start_failure(Cause.of(ValueError(text))).hint


def test_the_childs_own_error_replaces_the_parents_pointer():
    real = Cause.of(ValueError("the real cause"))
    assert root_cause(POINTER, [real, Cause.of(POINTER)]) == real


def test_a_child_killed_in_silence_is_the_hosts_fault():
    explained = explain_start_failure(root_cause(POINTER, []))
    assert (explained.code, explained.blame) == ("engine_killed", HOST)


def test_a_secret_in_vllms_error_is_masked(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    explained = explain_start_failure(Cause.of(ValueError("bad token hf_0123456789")))
    assert "bad token ***" in explained.message


def test_an_old_vllm_is_refused_by_name():
    with pytest.raises(WorkerError, match=r"vLLM 0\.11\.2 does not work"):
        check_version("0.11.2")
