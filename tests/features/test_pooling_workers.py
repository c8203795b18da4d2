"""Models that do not generate: one worker that embeds, and one that ranks."""

import json

import numpy as np
import pytest

from testbed.harness import Endpoint, error_of
from tests.features.support import checked, output_of, printed_by

pytestmark = pytest.mark.engine

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "What is the capital of France?"
DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France."]


class TestEmbedder:
    @pytest.fixture(scope="class")
    @staticmethod
    def worker():
        with Endpoint(MODEL_NAME=EMBEDDER, MAX_MODEL_LEN=None) as running:
            yield running.wait_ready()

    def test_related_texts_lie_closer(self, worker):
        reply = worker.openai_client().embeddings.create(model=EMBEDDER, input=[QUERY, *DOCUMENTS])
        query, bananas, paris = (np.array(item.embedding) for item in reply.data)
        assert query.shape == (384,)
        assert query @ paris > query @ bananas + 0.5

    def test_a_reply_over_the_chunk_limit_arrives_whole(self, worker):
        output = output_of(worker, {"route": "/v1/embeddings", "body": {"input": ["a"] * 200}})
        assert len(output["data"]) == 200
        assert len(json.dumps(output)) > 1_000_000

    def test_the_input_that_is_too_long_is_named(self, worker):
        body = {"input": ["a"] * 40 + ["word " * 600, "a"]}
        error = error_of(worker.runsync({"route": "/v1/embeddings", "body": body}))
        assert (error["code"], error["message"][:9]) == ("context_too_long", "Prompt 40")

    def test_the_example_and_check(self, worker):
        assert printed_by(worker, "examples/embeddings.py").startswith("Paris")
        assert "OpenAI route: /v1/embeddings" in checked(worker)

    def test_a_prompt_is_answered_with_the_routes_that_exist(self, worker):
        error = error_of(worker.runsync({"prompt": "Hello"}))
        assert error["code"] == "unknown_route"
        assert "/v1/embeddings" in error["hint"]


class TestRanker:
    @pytest.fixture(scope="class")
    @staticmethod
    def worker():
        model = "cross-encoder/ms-marco-MiniLM-L6-v2"
        with Endpoint(MODEL_NAME=model, MAX_MODEL_LEN=None) as running:
            yield running.wait_ready()

    def test_rerank_puts_the_answer_first(self, worker):
        body = {"query": QUERY, "documents": DOCUMENTS}
        reply = worker.openai_client().post("/rerank", body=body, cast_to=object)
        assert [result["index"] for result in reply["results"]] == [1, 0]

    def test_score_rates_the_answer_higher(self, worker):
        job = {"route": "/v1/score", "body": {"text_1": QUERY, "text_2": DOCUMENTS}}
        (reply,) = worker.runpod_client().run_sync(job, timeout=120)
        bananas, paris = (item["score"] for item in reply["data"])
        assert paris > bananas

    def test_the_example_and_check(self, worker):
        assert "Paris" in printed_by(worker, "examples/reranking.py").splitlines()[0]
        assert "whole job:    /v1/rerank" in checked(worker)
