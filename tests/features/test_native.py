import json
import subprocess
import sys

import pytest

from testbed.harness import native_text, worker_environment
from testbed.real_models import linked_model
from tests.features.support import GREEDY, QUESTION, output_of, streamed

# Its answer has characters of several tokens. The token limit must not fall inside one: vLLM
# leaves out such a half, where transformers writes U+FFFD.
PROMPT = "Café, 咖啡, ☕. The word for coffee in"

# In a child, so that the test process never holds a model.
REFERENCE = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, prompt, messages = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
answers = {}
for name, text in (("prompt", prompt), ("messages", chat)):
    inputs = tokenizer(text, return_tensors="pt")
    length = inputs.input_ids.shape[1]
    new = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0, length:]
    usage = {"input": length, "output": len(new)}
    answers[name] = {"text": tokenizer.decode(new, skip_special_tokens=True), "usage": usage}
print(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = linked_model(tmp_path_factory.mktemp("reference"))
    command = [sys.executable, "-c", REFERENCE, folder, PROMPT, json.dumps(QUESTION)]
    printed = subprocess.check_output(command, env=worker_environment(), timeout=600)
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize(("shape", "content"), [("prompt", PROMPT), ("messages", QUESTION)])
def test_greedy_text_is_the_same_whole_streamed_and_in_transformers(
    endpoint, reference, shape, content
):
    client, expected = endpoint.runpod_client(), reference[shape]
    job = {shape: content, "sampling_params": {"temperature": 0, "max_tokens": 12}}
    whole = client.run_sync(job, timeout=120)
    running = client.run(job | {"stream": True})
    chunks = list(running.stream())
    assert expected["text"].strip()
    for outputs in (whole, chunks, running.output(timeout=120)):
        assert native_text(outputs) == expected["text"]
        assert outputs[-1]["usage"].items() >= expected["usage"].items()
        assert outputs[-1]["choices"][0]["finish_reason"] == whole[0]["choices"][0]["finish_reason"]


def test_30_jobs_at_once_each_get_their_own_answer_and_exact_usage(endpoint):
    def job(number):
        # The prompt's length, the answer's length and the answer's one token all tell jobs apart.
        sampling = {"max_tokens": 10 + number, "allowed_token_ids": [1000 + number]}
        prompt = [100] * (1 + number)
        return {"prompt": prompt, "sampling_params": sampling, "stream": number % 2 == 0}

    client, engines = endpoint.runpod_client(), endpoint.worker_status()["engine_pids"]
    running = [client.run(job(number)) for number in range(30)]
    replies = [endpoint.wait(one.job_id) for one in running]
    for number, reply in enumerate(replies):
        tokens = {"route": "/detokenize", "body": {"tokens": [1000 + number] * (10 + number)}}
        assert native_text(reply["output"]) == output_of(endpoint, tokens)["prompt"]
        usage = reply["output"][0]["usage"]
        assert (usage["input"], usage["output"]) == (1 + number, 10 + number)
    assert endpoint.worker_status()["engine_pids"] == engines
    assert len(endpoint.workers) == 1


def test_a_prompt_stops_at_100_tokens_and_a_chat_goes_on(endpoint):
    sampling = {"temperature": 0, "min_tokens": 100, "allowed_token_ids": [2, 1000]}
    sampling |= {"logit_bias": {"2": 100}}  # the end token wins as soon as it may
    jobs = [{"prompt": "Hi"}, {"messages": QUESTION}]
    ids = [endpoint.run(job | {"sampling_params": sampling}) for job in jobs]
    prompt, chat = (endpoint.wait(job_id)["output"][0] for job_id in ids)
    assert (prompt["usage"]["output"], prompt["choices"][0]["finish_reason"]) == (100, "length")
    assert (chat["usage"]["output"], chat["choices"][0]["finish_reason"]) == (101, "stop")


def test_streamed_choices_and_prompts_keep_their_places_and_counts(endpoint):
    sampling = {"n": 2, "seed": 1, "max_tokens": 4, "ignore_eos": True, "logprobs": 2}
    job = {"prompt": ["One, two,", "The sky is very"], "sampling_params": sampling}
    whole = output_of(endpoint, job)
    chunks = streamed(endpoint, job | {"stream": True})
    for index, choice in enumerate(whole["choices"]):
        pieces = [chunk["choices"][index] for chunk in chunks]
        assert "".join(text for piece in pieces for text in piece["tokens"]) == choice["text"]
        tokens = [token for one in pieces for token in one.get("logprobs", {}).get("tokens", ())]
        assert tokens == choice["logprobs"]["tokens"]
    assert chunks[-1]["usage"] == {"input": whole["usage"]["prompt_tokens"], "output": 16}


def test_characters_of_several_tokens_are_streamed_whole(endpoint):
    text = "咖啡☕😀"
    job = {"prompt": "Say:", "stream": True, "sampling_params": {"guided_choice": [text]}}
    assert native_text(streamed(endpoint, job)) == text


def test_a_native_chat_takes_logprobs_as_a_count(endpoint):
    job = {"messages": QUESTION, "sampling_params": GREEDY | {"logprobs": 3}}
    first = output_of(endpoint, job)["choices"][0]["logprobs"]["content"][0]
    assert len(first["top_logprobs"]) == 3
