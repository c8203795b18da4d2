import json

import pytest

from testbed.made_up_models import REPO
from vllm_worker.vllm_facts.facts import image_facts, load_facts


def plan(run, model, **variables):
    done = run("plan", model, "--json", **variables)
    assert done.returncode == 0, done.said
    return json.loads(done.stdout)


def test_the_cheapest_pool_that_fits_comes_first(run, sparse_model):
    report = plan(run, sparse_model, RUNPOD_API_KEY=None)
    assert report["weights_bytes"] == pytest.approx(16.06e9, rel=0.001)
    assert report["kv_bytes_per_token"] == 131072
    first, prices = report["choices"][0], [choice["usd_per_hour"] for choice in report["choices"]]
    assert (first["pool"], first["count"], first["gpu_gb"]) == ("AMPERE_24", 1, 24)
    assert 20_000 < first["max_context"] < 40_000
    assert prices == sorted(prices)
    assert "August 2026" in report["prices"]
    text = run("plan", sparse_model).stdout
    assert all(words in text for words in ("AMPERE_24", "$/hour", "Container disk: 45 GB"))


def test_the_workers_variables_apply(run, sparse_model):
    long = plan(run, sparse_model, MAX_MODEL_LEN="128K")
    assert {choice["max_context"] for choice in long["choices"]} == {131072}
    assert long["variables"]["MAX_MODEL_LEN"] == "128K"
    small = plan(run, sparse_model, QUANTIZATION="fp8", KV_CACHE_DTYPE="fp8")
    assert (small["choices"][0]["pool"], small["kv_bytes_per_token"]) == ("AMPERE_16", 65536)
    assert {c["count"] for c in plan(run, sparse_model, TENSOR_PARALLEL_SIZE="4")["choices"]} == {4}
    assert "allows 131072" in run("plan", sparse_model, MAX_MODEL_LEN="1M").stderr
    assert "model_too_large" in run("plan", sparse_model, GPU_MEMORY_UTILIZATION="0.01").stderr


def test_with_a_key_the_prices_are_the_catalogues(run, api, sparse_model):
    api.gpus = [
        {"pool": "NEW_64", "memory": 64, "price": {"serverless": 0.5}},
        {"pool": None, "memory": 24, "price": {"secure": 0.1}},
    ]
    report = plan(run, sparse_model)
    assert [(c["pool"], c["usd_per_hour"]) for c in report["choices"]] == [("NEW_64", 0.5)]
    assert "catalogue" in report["prices"]
    assert "refused the key" in plan(run, sparse_model, RUNPOD_API_KEY="wrong")["prices"]


def test_of_a_hub_model_only_headers_are_read_and_nothing_is_kept(run, hub, tmp_path):
    sent = []
    hub.before_sending = lambda name, count: sent.append(count)
    done = run("plan", REPO, "--json", PYTHONPROFILEIMPORTTIME="1")
    assert json.loads(done.stdout)["weights_bytes"] == 2 * 2**20
    assert sum(sent) < 300_000
    assert not [path for path in tmp_path.rglob("*") if "Tiny" in str(path)]
    assert "| torch" not in done.stderr


def test_the_facts_in_the_package_are_the_tested_releases():
    kept, found = image_facts(), load_facts()
    assert kept.vllm_version == found.vllm_version.partition("+")[0], "run `make docs`"
    assert (kept.flags.keys(), kept.request_fields) == (found.flags.keys(), found.request_fields)
    assert kept.architectures == found.architectures
