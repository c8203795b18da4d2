import pytest

from testbed.harness import native_text
from testbed.real_models import linked_model
from testbed.reference import greedy_answer
from tests.features.support import GREEDY, QUESTION, output_of, streamed

# Its answer has characters of several tokens. The token limit must not fall inside one: vLLM
# leaves out such a half, where transformers writes U+FFFD.
PROMPT = "Café, 咖啡, ☕. The word for coffee in"


@pytest.mark.parametrize(("shape", "content"), [("prompt", PROMPT), ("messages", QUESTION)])
def test_greedy_text_is_the_same_whole_streamed_and_in_transformers(
    endpoint, tmp_path, shape, content
):
    client, expected = endpoint.runpod_client(), greedy_answer(linked_model(tmp_path), content, 12)
    job = {shape: content, "sampling_params": {"temperature": 0, "max_tokens": 12}}
    whole = client.run_sync(job, timeout=120)
    running = client.run(job | {"stream": True})
    chunks = list(running.stream())
    assert expected["text"].strip()
    for outputs in (whole, chunks, running.output(timeout=120)):
        assert native_text(outputs) == expected["text"]
        assert outputs[-1]["usage"].items() >= expected["usage"].items()
        assert outputs[-1]["choices"][0]["finish_reason"] == whole[0]["choices"][0]["finish_reason"]


def test_30_jobs_at_once_each_get_their_own_answer_and_exact_usage(small_worker):
    def job(number):
        # The prompt's length, the answer's length and the answer's one token all tell jobs apart.
        sampling = {"max_tokens": 10 + number, "allowed_token_ids": [1000 + number]}
        prompt = [100] * (1 + number)
        return {"prompt": prompt, "sampling_params": sampling, "stream": number % 2 == 0}

    client, engines = small_worker.runpod_client(), small_worker.worker_status()["engine_pids"]
    running = [client.run(job(number)) for number in range(30)]
    replies = [small_worker.wait(one.job_id) for one in running]
    for number, reply in enumerate(replies):
        tokens = {"route": "/detokenize", "body": {"tokens": [1000 + number] * (10 + number)}}
        assert native_text(reply["output"]) == output_of(small_worker, tokens)["prompt"]
        usage = reply["output"][0]["usage"]
        assert (usage["input"], usage["output"]) == (1 + number, 10 + number)
    assert small_worker.worker_status()["engine_pids"] == engines
    assert len(small_worker.workers) == 1


def test_a_prompt_stops_at_100_tokens_and_a_chat_goes_on(small_worker):
    sampling = {"temperature": 0, "min_tokens": 100, "allowed_token_ids": [2, 1000]}
    sampling |= {"logit_bias": {"2": 100}}  # the end token wins as soon as it may
    jobs = [{"prompt": "Hi"}, {"messages": QUESTION}]
    ids = [small_worker.run(job | {"sampling_params": sampling}) for job in jobs]
    prompt, chat = (small_worker.wait(job_id)["output"][0] for job_id in ids)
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
