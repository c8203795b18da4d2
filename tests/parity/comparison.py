"""Checks that a worker's tokens and logprobs are those of transformers and PEFT."""

import json
import os

from testbed.harness import Endpoint
from testbed.reference import Reference, load_model, peft_adapter, write_model
from tests.parity.families import FAMILIES
from vllm_worker.engine.device import is_cpu_build

DTYPE = os.environ.get("DTYPE") or ("float32" if is_cpu_build() else "bfloat16")
# Longer than the sliding windows, and than several blocks of the prefix cache.
QUESTIONS = [
    "Which of these rivers is the longest: the Nile, the Rhône, the Loire or the Donau? " * 3,
    "Count from 1 to 20, and then back again. " * 4,
]
NEW_TOKENS = 24
# Tests may share one GPU.
MEMORY = {"KV_CACHE_MEMORY_BYTES": str(2**28)} | (
    {} if is_cpu_build() else {"GPU_MEMORY_UTILIZATION": "0.1"}
)


def tolerance():
    """For one logprob. These models' logits are of order 1, so it is a number of roundings."""
    import torch

    # A float32 sum has thousands of roundings in it. The short types are summed in float32.
    return max(16 * torch.finfo(getattr(torch, DTYPE)).eps, 1024 * torch.finfo(torch.float32).eps)


def chat(question, adapter, **fields):
    body = {
        "messages": [{"role": "user", "content": question}],
        "temperature": 0,
        "max_tokens": NEW_TOKENS,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 5,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        **({"model": adapter} if adapter else {}),
    }
    return {"route": "/v1/chat/completions", "body": body | fields}


def ask_together(endpoint, jobs):
    """One job, so that the engine has them all in the same steps."""
    reply = endpoint.runsync({"batch": jobs}, timeout=300)
    assert reply["status"] == "COMPLETED", reply
    results = reply["output"][0]["results"]
    assert [result for result in results if "error" in result] == []
    return [result["output"] for result in results]


def error_of(reply, reference, adapter):
    """The largest difference in any logprob, or by which a token was not the likeliest."""
    [choice] = reply["choices"]
    prompt, answer = reply["prompt_token_ids"], choice["token_ids"]
    expected = reference.logprobs(prompt + answer, adapter)
    errors = []
    for row, scores in zip(expected, (reply["prompt_logprobs"] or [])[1:], strict=False):
        errors += [abs(row[int(token)] - score["logprob"]) for token, score in scores.items()]
    rows = expected[len(prompt) - 1 : -1]
    for row, token, step in zip(rows, answer, choice["logprobs"]["content"], strict=True):
        # Two tokens that are nearly as likely may swap places, each by its own error.
        errors.append((row.max() - row[token]) / 2)
        for top in step["top_logprobs"]:
            errors.append(abs(row[int(top["token"].removeprefix("token_id:"))] - top["logprob"]))
    assert len(answer) == NEW_TOKENS
    return float(max(errors))


def assert_parity(name, tmp_path):
    family = FAMILIES[name]
    folder = write_model(tmp_path / name, name, DTYPE, sharded=family.sharded, **family.config)
    assert (folder / "model.safetensors.index.json").exists() == family.sharded
    adapters = {adapter: tmp_path / adapter for adapter in family.adapters}
    for seed, (adapter, options) in enumerate(family.adapters.items()):
        drawing = {"seed": seed, "dtype": DTYPE, "std": lambda inputs: 0.5 / inputs**0.5}
        model = load_model(folder)
        peft_adapter(model, adapters[adapter], task_type="CAUSAL_LM", **drawing, **options)
    variables = {"MODEL_NAME": str(folder), "DTYPE": DTYPE, **MEMORY, **family.variables}
    if adapters:
        modules = [{"name": adapter, "path": str(path)} for adapter, path in adapters.items()]
        variables |= {"LORA_MODULES": json.dumps(modules), "MAX_LORAS": str(len(adapters))}
    cases = [(question, adapter) for question in QUESTIONS for adapter in (*adapters, None)]

    with Endpoint(**variables) as endpoint:
        reference = Reference(folder, adapters, **family.meant)
        endpoint.wait_ready()
        scored = ask_together(endpoint, [chat(*case, prompt_logprobs=1) for case in cases])
        # These read what the first ones left in the prefix cache.
        cached = ask_together(endpoint, [chat(*case) for case in reversed(cases)])

    errors = []
    for (question, adapter), *replies in zip(cases, scored, reversed(cached), strict=True):
        prompt = reference.prompt([{"role": "user", "content": question}])
        assert [reply["prompt_token_ids"] for reply in replies] == [prompt, prompt]
        assert len(replies[0]["prompt_logprobs"]) == len(prompt)
        errors += [(error_of(reply, reference, adapter), adapter or "base") for reply in replies]
    print(f"{name} in {DTYPE}: largest error {max(errors)[0]:.2g}, of {tolerance():.2g} allowed")
    assert [(error, model) for error, model in errors if not error <= tolerance()] == []

    # The comparison would notice if an adapter or a setting were dropped.
    plain = Reference(folder)
    for (_, adapter), reply in zip(cases, scored, strict=True):
        if adapter or family.meant:
            assert error_of(reply, plain, None) > 2 * tolerance()
