import logging
import pickle
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest

from vllm_worker.errors import WorkerError
from vllm_worker.settings import (
    DEFAULT_LOCAL_MODEL,
    check_listener,
    load_settings,
    log_settings,
)


def test_an_unset_model_is_a_small_one_locally_and_an_error_on_the_platform(facts, refusal):
    assert load_settings({}, facts).model == DEFAULT_LOCAL_MODEL
    message = refusal(MODEL_NAME=" ", RUNPOD_ENDPOINT_ID="abc", MODEL="org/model")
    assert "MODEL_NAME is not set" in message
    assert "MODEL is not a setting" in message


@pytest.mark.parametrize(
    ("typed", "model", "revision"),
    [
        ("Org/Name", "Org/Name", None),
        ("/models/my model", "/models/my model", None),
        ("s3://bucket/name", "s3://bucket/name", None),
        ("https://huggingface.co/Org/Name/", "Org/Name", None),
        ("huggingface.co/gpt2", "gpt2", None),
        ("https://huggingface.co/gpt2/tree/main", "gpt2", None),
        ("https://hf.co/Org/Name?library=vllm#use", "Org/Name", None),
        ("https://huggingface.co/Org/Name.git", "Org/Name", None),
        ("https://huggingface.co/Org/Name/tree/v1.0", "Org/Name", "v1.0"),
        ("https://huggingface.co/Org/Name/tree/refs%2Fpr%2F3", "Org/Name", "refs/pr/3"),
        ("https://huggingface.co/Org/Name/blob/main/config.json", "Org/Name", None),
        ("https://huggingface.co/Org/Name:abc123", "Org/Name", "abc123"),
        ("hf://Org/Name@abc123", "Org/Name", "abc123"),
        ("https://huggingface.co/Org/Name/tree/v2/runs/final", "Org/Name/runs/final", "v2"),
        ("Org/Name@v2", "Org/Name", "v2"),
        ("Org/Name:main", "Org/Name", None),
        ("hosted_vllm/Org/Name", "Org/Name", None),
        ("Org\\Name", "Org/Name", None),
    ],
)
def test_the_served_name_is_the_model_as_typed_or_a_urls_id(load, typed, model, revision):
    settings = load(MODEL_NAME=typed)
    assert (settings.model, settings.flags.get("revision")) == (model, revision)
    assert settings.flags["served_model_name"] == [model]


def test_a_url_is_never_read_as_another_model(refusal):
    assert "not a model's page" in refusal(MODEL_NAME="https://huggingface.co/datasets/a/b")
    assert "MODEL_REVISION" in refusal(MODEL_NAME="hf.co/a/b/tree/v1", MODEL_REVISION="v2")


def test_the_workers_own_variables_are_typed(load):
    settings = load(
        MAX_CONCURRENCY="8",
        NATIVE_STREAM_FORMAT="SSE",
        RAW_OPENAI_OUTPUT="0",
        VLLM_STARTUP_TIMEOUT="90.5",
        ALLOWED_ROUTES="v1/load_*, /sleep",
        BASE_PATH="'/workspace/'",
        XDG_CACHE_HOME="/cache",
        HUGGING_FACE_HUB_TOKEN=" hf_abc\n",
    )
    assert (settings.max_concurrency, settings.startup_timeout) == (8, 90.5)
    assert (settings.native_stream_format, settings.raw_openai_output) == ("sse", False)
    assert settings.allowed_routes == ("/v1/load_*", "/sleep")
    assert settings.base_path == Path("/workspace")
    assert settings.local_cache_dir == Path("/cache/vllm-worker")
    assert settings.hf_token.get_secret_value() == "hf_abc"
    assert settings.flags.keys() == {"served_model_name"}


def test_settings_are_frozen_and_cross_processes(load):
    settings = load(HF_TOKEN="hf_abc", DTYPE="half")
    assert pickle.loads(pickle.dumps(settings)) == settings
    with pytest.raises(pydantic.ValidationError):
        settings.model = "other"


def test_an_alias_wins_and_says_so(load):
    settings = load(TOKENIZER="a/b", TOKENIZER_NAME="c/d", MODEL_REVISION="", REVISION="v1")
    assert (settings.flags["tokenizer"], settings.flags["revision"]) == ("c/d", "v1")
    assert settings.warnings == ("TOKENIZER is ignored, because TOKENIZER_NAME is set.",)


def test_cluster_variables_count_only_with_several_nodes(load, refusal):
    cluster = {"NODE_RANK": "1", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
    assert load(**cluster, NNODES="1").flags.keys() == {"nnodes", "served_model_name"}
    for nodes in ({"NNODES": "2"}, {"VLLM_EXTRA_ARGS": "--nnodes 2"}):
        flags = load(**cluster, **nodes).flags
        assert [flags[name.lower()] for name in cluster] == [1, "head", 29500]
    assert "below NNODES" in refusal(NNODES="2", NODE_RANK="2")


def test_what_kubernetes_injects_reaches_neither_flags_nor_vllm(load):
    injected = {
        "VLLM_PORT": "tcp://10.0.0.1:8000",
        "VLLM_PORT_8000_TCP_ADDR": "10.0.0.1",
        "VLLM_SERVICE_HOST": "10.0.0.1",
        "MASTER_PORT": "tcp://10.0.0.2:29500",
    }
    settings = load(**injected, NNODES="2", VLLM_HOST_IP="127.0.0.1", KUBERNETES_SERVICE_HOST="k")
    assert set(settings.engine_env_removals) == set(injected)
    assert "master_port" not in settings.flags
    assert (settings.warnings, settings.host) == ((), "0.0.0.0")


def test_blanks_and_our_own_names_are_kept_from_vllm(load):
    ours = {"VLLM_API_KEY": "key", "VLLM_EXTRA_ARGS": "--seed 1"}
    blank = {"VLLM_CPU_KVCACHE_SPACE": "", "HF_TOKEN": "None", "HF_HOME": ""}
    settings = load(**ours, **blank, VLLM_PORT="8000", CUDA_VISIBLE_DEVICES="")
    assert set(settings.engine_env_removals) == {*ours, *blank}


def test_an_images_or_shells_variables_are_neither_read_nor_warned_of(load):
    ambient = """
    HF_REVISION TOS_ACCESS_KEY TOS_ENDPOINT PATH HOME
    HOSTNAME PWD OLDPWD SHLVL TERM LANG USER SHELL CONFIG HELP DEBIAN_FRONTEND
    NVARCH NV_CUDA_CUDART_VERSION NVIDIA_VISIBLE_DEVICES CUDA_VERSION LD_LIBRARY_PATH PYTHONPATH
    TORCH_CUDA_ARCH_LIST UV_HTTP_TIMEOUT VLLM_USAGE_SOURCE TOKENIZERS_PARALLELISM SSL_CERT_FILE
    HF_HOME HF_HUB_CACHE HF_HUB_OFFLINE HF_TOKEN_PATH HF_ENDPOINT RUNPOD_API_KEY PUBLIC_KEY MAX_JOBS
    OMP_NUM_THREADS MAKELEVEL BAKED_MODEL_DIR TOS_REGION DOWNLOADER_MODEL_NAME WORLD_SIZE RANK"""
    settings = load(**dict.fromkeys(ambient.split(), "x"))
    assert (settings.flags, settings.warnings) == (load().flags, ())


def test_a_foreign_log_level_or_listener_value_stops_no_queue_worker(load):
    settings = load(LOG_LEVEL="trace", HOST="x86_64-conda-linux-gnu", PORT="http", UDS="/socket")
    assert settings.flags == load().flags
    assert [warning.split()[0] for warning in settings.warnings] == ["LOG_LEVEL='trace'", "UDS"]
    with pytest.raises(WorkerError, match=r"(?s)HOST=.*PORT="):
        check_listener(settings)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("MAX_MODEL_LENGTH", "MAX_MODEL_LEN"),
        ("GPU_MEMORY_UTILISATION", "GPU_MEMORY_UTILIZATION"),
        ("TENSOR_PARALEL_SIZE", "TENSOR_PARALLEL_SIZE"),
        ("MAX_CONCURENCY", "MAX_CONCURRENCY"),
        ("trust_remote_code", "TRUST_REMOTE_CODE"),
        ("max-num-seqs", "MAX_NUM_SEQS"),
        ("DTYPE ", "DTYPE"),
        ("VLLM_MAX_MODEL_LEN", "MAX_MODEL_LEN"),
        ("HUGGINGFACE_TOKEN", "HF_TOKEN"),
    ],
)
def test_a_near_miss_is_pointed_out(load, typed, meant):
    assert load(**{typed: "1"}).warnings == (f"{typed} is not a setting. Did you mean {meant}?",)


def test_the_log_gives_sources_and_no_secrets(load, caplog):
    settings = load(
        MODEL_REVISION="v1",
        API_KEY="SECRET1",
        VLLM_EXTRA_ARGS="--hf-token SECRET2 --api-key SECRET3 --seed 3",
        MODEL_LOADER_EXTRA_CONFIG='{"a": {"s3_secret_access_key": "SECRET4"}}',
        OTLP_TRACES_ENDPOINT="https://user:SECRET5@host/path?signature=SECRET6",
        CUSTOM_CHAT_TEMPLATE="SECRET7 {{ messages }}",
        SWAP_SPACE="4",
    )
    with caplog.at_level(logging.INFO, "vllm_worker"):
        log_settings(settings)
    assert "REVISION=v1 (MODEL_REVISION)" in caplog.text
    assert "SEED=3 (--seed in VLLM_EXTRA_ARGS)" in caplog.text
    assert "MAX_CONCURRENCY=30" in caplog.text
    assert caplog.text.count("SWAP_SPACE") == 1
    assert "SECRET" not in caplog.text


def test_a_fault_does_not_quote_a_secret(refusal):
    assert "SECRET" not in refusal(HF_TOKEN="a SECRET", HF_OVERRIDES='{"token": "SECRET')
    assert "SECRET" not in refusal(VLLM_EXTRA_ARGS="--hf-token 'a SECRET' --hf-tokn=SECRET")


def test_loading_settings_imports_nothing_heavy(facts):
    script = (
        "import sys; from vllm_worker import settings; from vllm_worker.vllm_facts import facts;"
        "settings.load_settings({'CUSTOM_CHAT_TEMPLATE': '{{ messages }}'}, facts.load_facts());"
        "print(sorted({'vllm', 'torch', 'transformers', 'yaml'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
