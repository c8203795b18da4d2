"""One worker set up as RunPod's console would: junk values, LoRA adapters and its own template."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from testbed.harness import MODEL, Endpoint, error_of, native_text, worker_environment
from tests.features.support import GREEDY, QUESTION, chat_text, output_of, printed_by, streamed
from tests.settings.console import console_variables
from vllm_worker.settings import load_settings
from vllm_worker.vllm_facts.facts import load_facts

pytestmark = pytest.mark.engine

SERVED = "my-model"
PROMPT = {"prompt": "The capital of France is", "sampling_params": GREEDY}
TEMPLATE = "{% for message in messages %}Question: {{ message.content }}\n{% endfor %}Answer:"
JUNK = {
    "MODEL_NAME": f" https://huggingface.co/{MODEL} ",
    **dict.fromkeys(("TOKENIZER", "MODEL_REVISION", "DOWNLOAD_DIR", "ROPE_SCALING"), ""),
    **dict.fromkeys(("SPECULATIVE_MODEL", "TOOL_CALL_PARSER", "REASONING_PARSER"), ""),
    **dict.fromkeys(("QUANTIZATION", "DISTRIBUTED_EXECUTOR_BACKEND"), "None"),
    **dict.fromkeys(("TOKENIZER_MODE", "KV_CACHE_DTYPE", "LORA_DTYPE", "DEVICE"), "auto"),
    **dict.fromkeys(("MAX_NUM_BATCHED_TOKENS", "NUM_GPU_BLOCKS_OVERRIDE", "MAX_CPU_LORAS"), "0"),
    **dict.fromkeys(("NUM_SPECULATIVE_TOKENS", "NUM_LOOKAHEAD_SLOTS", "ROPE_THETA", "SEED"), "0"),
    **dict.fromkeys(("TRUST_REMOTE_CODE", "SKIP_TOKENIZER_INIT", "DISABLE_LOG_STATS"), "False"),
    **dict.fromkeys(("TENSOR_PARALLEL_SIZE", "PIPELINE_PARALLEL_SIZE", "RAW_OPENAI_OUTPUT"), "1"),
    "DTYPE": "Float32",
    "MAX_MODEL_LEN": '"1024"',
    "MAX_NUM_SEQS": " 32 ",
    "ENFORCE_EAGER": "TRUE",
    "SWAP_SPACE": "4",
    "GUIDED_DECODING_BACKEND": "outlines",
    "DISABLE_LOG_REQUESTS": "true",
    "DEFAULT_BATCH_SIZE": "50",
    "OPENAI_RESPONSE_ROLE": "assistant",
    "OPENAI_SERVED_MODEL_NAME_OVERRIDE": SERVED,
    "VLLM_PORT": "tcp://127.0.0.1:8000",  # what Kubernetes injects for a service named vllm
}


def write_adapter(folder, seed):
    """A random rank-8 adapter for SmolLM2-135M, strong enough to change its words."""
    random, weights = np.random.default_rng(seed), {}
    for layer in range(30):
        name = f"base_model.model.model.layers.{layer}.self_attn.o_proj"
        weights[f"{name}.lora_A.weight"] = random.normal(0, 0.2, (8, 576)).astype("float32")
        weights[f"{name}.lora_B.weight"] = random.normal(0, 0.2, (576, 8)).astype("float32")
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return {"name": folder.name, "path": str(folder)}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [write_adapter(root / name, seed) for seed, name in enumerate(("red", "blue", "late"))]


@pytest.fixture(scope="module")
def worker(adapters):
    own = {
        "OPENAI_SERVED_MODEL_NAME_OVERRIDE": SERVED,
        "BASE_PATH": "/nonexistent/runpod-volume",
        "LORA_MODULES": json.dumps(adapters[:2]),
        "CUSTOM_CHAT_TEMPLATE": TEMPLATE,
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "true",
        "ALLOWED_ROUTES": "/v1/load_*",
        "TOOL_CALL_PARSER": "auto",
        # On a CPU, compiling takes minutes and the memory share means the machine's RAM.
        "ENFORCE_EAGER": "True",
        "VLLM_CPU_KVCACHE_SPACE": "1",
    }
    with Endpoint(**JUNK | console_variables() | own) as running:
        yield running.wait_ready()


def test_junk_values_give_the_engine_the_flags_of_tidy_ones():
    """On the worker, the console's defaults take the place of some of them."""
    flags = load_settings(worker_environment(**JUNK), load_facts()).flags
    assert (flags["dtype"], flags["max_model_len"], flags["max_num_seqs"]) == ("float32", 1024, 32)
    assert flags["enforce_eager"] is True
    assert not flags.keys() & {"distributed_executor_backend", "quantization", "speculative_config"}


def test_a_variable_that_does_nothing_is_logged_once(worker):
    assert worker.log.count("SWAP_SPACE") == 1


def test_clients_of_the_first_generation_are_served_unchanged(worker):
    client = worker.runpod_client()
    job = PROMPT | {"max_batch_size": 50, "min_batch_size": 1, "batch_size_growth_factor": 3}
    (whole,) = client.run_sync(job, timeout=120)
    assert whole["choices"][0]["tokens"][0].startswith(" Paris")
    chunks = list(client.run(job | {"stream": True, "use_openai_format": False}).stream())
    assert native_text(chunks) == whole["choices"][0]["tokens"][0]
    assert native_text([whole]) == whole["choices"][0]["text"] == native_text(chunks)
    assert whole["usage"]["output"] == whole["usage"]["completion_tokens"] == 8
    assert chunks[-1]["usage"] == {"input": 5, "output": 8}


def test_clients_of_the_second_generation_are_served_unchanged(worker):
    whole = output_of(worker, PROMPT)
    assert whole["choices"][0]["text"].startswith(" Paris")
    assert (whole["model"], whole["usage"]["completion_tokens"]) == (SERVED, 8)
    body = {"prompt": PROMPT["prompt"], **GREEDY}
    routed = output_of(worker, {"route": "/v1/completions", "method": "post", "body": body})
    assert routed["choices"][0]["text"] == whole["choices"][0]["text"]
    events = streamed(worker, {"openai_input": {"messages": QUESTION, "stream": True, **GREEDY}})
    assert "".join(events).endswith("data: [DONE]\n\n")


def test_the_custom_template_shapes_a_chat(worker):
    rendered = f"Question: {QUESTION[0]['content']}\nAnswer:"
    chat = output_of(worker, {"messages": QUESTION, "sampling_params": GREEDY})
    prompt = output_of(worker, PROMPT | {"prompt": rendered})
    assert native_text([chat]) == native_text([prompt])
    assert chat["usage"]["input"] == prompt["usage"]["input"]
    routed = {"route": "/v1/chat/completions", "body": {"messages": QUESTION, **GREEDY}}
    assert output_of(worker, routed)["choices"][0]["message"]["content"] == native_text([prompt])


def test_each_adapter_gives_its_own_text_whole_and_streamed(worker):
    client, texts = worker.openai_client(), set()
    assert {model.id for model in client.models.list()} >= {SERVED, "red", "blue"}
    for name in (SERVED, "red", "blue"):
        request = {"model": name, "messages": QUESTION, **GREEDY, "max_tokens": 3}
        text = client.chat.completions.create(**request).choices[0].message.content
        assert chat_text(client.chat.completions.create(**request, stream=True)) == text
        assert native_text([output_of(worker, request)]) == text
        texts.add(text)
    assert len(texts) == 3


def test_every_form_of_lora_modules_reaches_the_engine_as_the_one_that_ran(adapters):
    def for_the_engine(value):
        settings = load_settings(worker_environment(LORA_MODULES=value), load_facts())
        return settings.flags["enable_lora"], settings.flags["lora_modules"]

    red, blue, _ = adapters
    pairs = [f"{adapter['name']}={adapter['path']}" for adapter in (red, blue)]
    objects = f"{json.dumps(red)} {json.dumps(blue)}"
    for form in (json.dumps([red, blue]), " ".join(pairs), ",".join(pairs), objects):
        assert for_the_engine(form) == (True, [red, blue])
    assert for_the_engine(json.dumps(red)) == for_the_engine(pairs[0]) == (True, [red])


def test_an_unknown_model_lists_the_adapters_too(worker):
    error = error_of(worker.runsync(PROMPT | {"model": "green"}))
    assert f"{SERVED}, red, blue" in error["hint"]


def test_only_the_routes_that_the_owner_opened_are_reached(worker, adapters):
    body = {"lora_name": "late", "lora_path": adapters[2]["path"]}
    output_of(worker, {"route": "/v1/load_lora_adapter", "body": body})
    assert output_of(worker, PROMPT | {"model": "late"})["model"] == "late"
    error = error_of(worker.runsync({"route": "/v1/unload_lora_adapter", "body": body}))
    assert error["code"] == "route_not_allowed"


def test_tools_on_a_template_without_them_ask_for_another_template(worker):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    error = error_of(worker.runsync({"messages": QUESTION, "tools": tools}))
    assert (error["code"], "writes no tool calls" in error["message"]) == (
        "unsupported_field",
        True,
    )
    assert "CUSTOM_CHAT_TEMPLATE" in error["hint"]


def test_the_example_of_adapters(worker):
    lines = printed_by(worker, "examples/adapters.py", "red", "blue").splitlines()
    assert [line.partition(":")[0] for line in lines] == ["red", "blue"]
