import pytest

from vllm_worker.engine.adapter_fit.refusal import Refusal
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


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("CUDA driver initialization failed, you might not have a CUDA gpu.", "gpu_unavailable"),
        ("Error in memory profiling. Initial free memory 20 GiB", "out_of_memory"),
        ("Insufficient space in /dev/shm for shared-memory allocation: 160 MiB", "host_fault"),
        (
            "out of resource: shared memory, Required: 131072, Hardware limit: 101376.",
            "gpu_unavailable",
        ),
        (
            "Triton Error [CUDA]: the provided PTX was compiled with an unsupported toolchain.",
            "gpu_unavailable",
        ),
        ("fp8 is not supported for the current GPU. Minimum capability: 89.", "gpu_unavailable"),
        ("not supported for the current GPU. Min capability: 89.", "gpu_unavailable"),
        (
            "Bfloat16 is only supported on GPUs with compute capability of at least 8.0.",
            "gpu_unavailable",
        ),
        (
            "No valid attention backend. Reasons: [compute capability not supported]",
            "gpu_unavailable",
        ),
        ("max_num_seqs (256) exceeds available Mamba cache blocks (77).", "out_of_memory"),
    ],
)
def test_what_another_host_may_not_have_is_the_hosts_fault(text, code):
    explained = explain_start_failure(Cause.of(RuntimeError(text)))
    assert (explained.code, explained.blame) == (code, HOST)


@pytest.mark.parametrize(
    ("error", "named"),
    [
        (
            ValueError("Unknown quantization method: bitsandbytes. Must be one of"),
            "vllm-bnb-plugin",
        ),
        (ImportError("Please install torchao via `pip install torchao>=0.10.0`"), "torchao"),
        (ModuleNotFoundError("No module named 'timm.data'"), "timm"),
    ],
)
def test_a_missing_package_is_named(error, named):
    explained = explain_start_failure(Cause.of(error))
    assert (explained.code, explained.blame) == ("package_missing", DEPLOYMENT)
    assert f" {named}" in explained.hint


def test_a_long_report_keeps_its_end():
    error = RuntimeError(f"Ninja build failed. {'-isystem /include ' * 999} cannot find -lcudart")
    message = explain_start_failure(Cause.of(error)).message
    assert message.endswith("cannot find -lcudart")
    assert len(message) < 2100


def test_an_error_with_no_message_is_told_by_its_place():
    with pytest.raises(AssertionError) as raised:
        exec(compile("\nassert 1 == 2", "/site-packages/vllm/scaled_mm.py", "exec"))
    explained = explain_start_failure(Cause.of(raised.value))
    assert explained.code == "engine_start_failed"
    assert explained.message.endswith("AssertionError: no message, from line 2 of scaled_mm.py")


def test_a_refused_adapter_is_named_with_its_own_fix():
    refusal = Refusal("it holds NaN.", "Train it again.").text("red")
    error = explain_start_failure(Cause.of(ValueError(f"Call to add_lora failed: {refusal}")))
    assert (error.code, error.hint) == ("adapter_unusable", "Train it again.")
    assert error.message == "The adapter red cannot be used: it holds NaN."


def test_a_masked_word_does_not_change_the_verdict(monkeypatch):
    monkeypatch.setenv("DEPLOY_STAGE", "initialization")
    error = explain_start_failure(Cause.of(RuntimeError("CUDA driver initialization failed")))
    assert (error.code, error.blame) == ("gpu_unavailable", HOST)
    assert "initialization" not in error.message
