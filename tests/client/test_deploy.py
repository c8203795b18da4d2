import os
import pty

import pytest

from testbed.made_up_models import REPO, config, tiny_model, without
from tests.features.support import printed_by

DEPLOY = ("deploy", REPO, "--image", "you/worker:1", "--name", "tiny")
TOKEN = "hf_not_a_real_token"


def test_it_shows_the_request_and_its_cost_and_changes_nothing_unasked(run, api):
    done = run(*DEPLOY)
    assert (done.returncode, api.writes) == (1, [])
    assert all(words in done.stdout for words in ("This creates", "workers.max: 3", "$0.58"))


@pytest.mark.parametrize(("answer", "made"), [(b"y\n", 1), (b"\n", 0)])
def test_a_terminal_is_asked(run, api, answer, made):
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    run(*DEPLOY, stdin=theirs)
    assert len(api.endpoints) == made


def test_it_creates_an_endpoint_that_scales_to_zero(run, api):
    shell = {"MAX_CONCURRENCY": "8", "SEED": "42", "LOG_LEVEL": "debug"}
    shell |= {"HF_TOKEN": TOKEN, "API_KEY": "of-this-shell"}
    done = run(*DEPLOY, "--yes", "-e", "MAX_CONCURRENCY", **shell)
    [made] = api.endpoints
    assert (made["type"], made["flashboot"], made["workers"]["min"]) == ("QUEUE", "FLASHBOOT", 0)
    assert made["gpu"] == {
        "pools": ["AMPERE_16", "AMPERE_24"],
        "count": 1,
        "minCudaVersion": "13.0",
    }
    assert made["env"] == {
        "MODEL_NAME": REPO,
        "MAX_CONCURRENCY": "8",
        "RUNPOD_INIT_TIMEOUT": "1800",
    }
    assert "Endpoint id: ep0" in done.stdout
    assert "Not sent from this shell: LOG_LEVEL, SEED." in done.stdout


def test_its_snippet_works(run, endpoint):
    snippet = run(*DEPLOY, "--yes").stdout.partition("from Python:")[2]
    here = snippet.replace("https://api.runpod.ai/v2/ep0", endpoint.url).replace("=200", "=8")
    assert printed_by(endpoint, "-c", here).strip()


def test_the_same_name_again_updates_only_what_differs(run, api):
    api.endpoints += [{"id": f"other{at}", "name": f"other {at}"} for at in range(5)]
    run(*DEPLOY, "--yes", "--max-workers", "7", "--env", "SEED=1", "--volume", "vol1")
    made = api.endpoints[-1]
    made["env"]["DB_PASSWORD"] = "set in the console"
    assert "as asked already" in run(*DEPLOY).stdout
    done = run(*DEPLOY, "--yes", "--image", "you/worker:2", "--unset", "SEED", "--min-workers", "1")
    assert [method for method, _ in api.writes] == ["POST", "PATCH"]
    assert api.writes[-1][1].keys() == {"image", "env", "workers"}
    assert (made["workers"]["max"], made["networkVolumes"]) == (7, ["vol1"])
    assert made["env"].keys() == {"MODEL_NAME", "RUNPOD_INIT_TIMEOUT", "DB_PASSWORD"}
    assert "image: you/worker:1 -> you/worker:2" in done.stdout
    assert "a month with no jobs" in done.stdout
    assert "cannot change" in run(*DEPLOY, "--yes", "--load-balancer").stderr


def test_a_load_balancer_starts_http_mode(run, api):
    done = run(*DEPLOY, "--yes", "--load-balancer", "--pool", "ada_24", "--gpus", "2")
    [made] = api.endpoints
    assert (made["args"], made["ports"], made["env"]["PORT"]) == (
        "vllm-worker http",
        ["80/http"],
        "80",
    )
    assert (made["gpu"]["pools"], made["gpu"]["count"]) == (["ADA_24"], 2)
    assert "https://ep0.api.runpod.ai/v1" in done.stdout


@pytest.mark.parametrize(("fault", "requests"), [("lost", 1), (429, 2)])
def test_a_lost_reply_or_a_rate_limit_makes_one_endpoint(run, api, fault, requests):
    api.faults = [fault]
    assert "Endpoint id: ep0" in run(*DEPLOY, "--yes").stdout
    assert (len(api.endpoints), len(api.writes)) == (1, requests)


def test_a_token_goes_only_where_it_is_needed_and_is_never_shown(run, api, hub):
    hub.intercept = lambda request: (
        "/resolve/" in request.path
        and "Authorization" not in request.headers
        and request.reply(401, X_Error_Code="GatedRepo")
    )
    assert "model_gated" in run(*DEPLOY, "--yes").stderr
    api.faults = [422]
    secrets = ("--env", "DB_PASSWORD=hunter2", "--env", "VLLM_EXTRA_ARGS=--api-key hunter3")
    refused, done = (run(*DEPLOY, "--yes", *secrets, HF_TOKEN=TOKEN) for _ in range(2))
    assert (refused.returncode, "HTTP 422: it is refused" in refused.stderr) == (1, True)
    assert api.endpoints[0]["env"]["HF_TOKEN"] == TOKEN
    assert "your HF_TOKEN goes into" in done.stdout
    assert not any(secret in refused.said + done.said for secret in (TOKEN, "hunter"))


@pytest.mark.parametrize(
    ("words", "variables", "complaint"),
    [
        ((), {"RUNPOD_API_KEY": "wrong"}, "refused the key"),
        ((), {"RUNPOD_API_KEY": None}, "no key"),
        (("--env", "MAX_MODEL_LEN=long"), {}, "MAX_MODEL_LEN"),
        (("--env", "MAX_MODLE_LEN=9"), {}, "Did you mean MAX_MODEL_LEN?"),
        (("--volume", "nowhere"), {}, "no network volume"),
        (("--gpus", "0"), {}, "gpu.count must be greater"),
        (("--pool", "H100"), {}, "ADA_80_PRO"),
        (("--min-workers", "9"), {}, "--max-workers"),
    ],
)
def test_a_fault_is_named_before_anything_is_sent(run, api, words, variables, complaint):
    done = run(*DEPLOY, "--yes", *words, **variables)
    assert (done.returncode, complaint in done.stderr, api.writes) == (1, True, [])


@pytest.mark.parametrize(
    ("files", "code"),
    [
        (without(tiny_model(), "model-00002-of-00002.safetensors"), "model_incomplete"),
        (
            tiny_model() | {"config.json": config(model_type="x", architectures=["X"])},
            "unsupported_architecture",
        ),
    ],
)
def test_a_model_that_would_not_start_is_not_deployed(run, api, hub, files, code):
    hub.publish(REPO, files)
    assert (code in run(*DEPLOY, "--yes").stderr, api.writes) == (True, [])


def test_flags_change_only_what_they_name(run, api):
    run(*DEPLOY, "--yes", "--pool", "AMPERE_80", "--gpus", "3")
    for words in (
        (*DEPLOY, "--max-workers", "9"),
        ("deploy", "--name", "tiny", "--max-workers", "8"),
    ):
        assert run(*words, "--yes").returncode == 0
        assert api.writes[-1][1].keys() == {"workers"}
    assert (api.endpoints[0]["gpu"]["pools"], api.endpoints[0]["gpu"]["count"]) == (
        ["AMPERE_80"],
        3,
    )


def test_an_endpoint_of_worker_vllm_can_start_afterwards(run, api):
    gpu = {"pools": ["ADA_48_PRO"], "count": 1, "excludedTypes": ["NVIDIA L40"]}
    theirs = {"id": "old", "name": "tiny", "type": "QUEUE", "image": "runpod/worker-v1-vllm:v2.16"}
    theirs |= {"args": "python3 /src/handler.py", "workers": {"min": 0, "max": 0}}
    api.endpoints.append(theirs | {"gpu": gpu | {"allowedCudaVersions": ["12.8"]}})
    done = run(*DEPLOY, "--yes")
    [endpoint] = api.endpoints
    assert endpoint["args"] == "", done.said
    assert endpoint["gpu"] == gpu | {"allowedCudaVersions": [], "minCudaVersion": "13.0"}
    assert "the most workers is 0" in done.stdout
    assert "the most workers is 0" in run(*DEPLOY).stdout


def test_a_larger_model_gets_more_time_and_gpus_that_hold_it(run, api, sparse_model):
    run(*DEPLOY, "--yes", "-e", "RUNPOD_INIT_TIMEOUT=600")
    done = run("deploy", sparse_model, "--name", "tiny", "--yes")
    assert "others are chosen" in done.stdout, done.said
    assert api.endpoints[0]["env"]["RUNPOD_INIT_TIMEOUT"] == "1800"
    assert api.endpoints[0]["gpu"]["pools"][0] == "AMPERE_24"


def test_no_secret_is_printed(run):
    secrets = ("STRIPE_SK=sk_hunter2", "INDEX=https://x.example/a?Signature=hunter3")
    done = run(*DEPLOY, "--json", *(word for each in secrets for word in ("-e", each)))
    assert "env.STRIPE_SK: ***" in done.stderr
    assert "hunter" not in done.said


def test_odd_replies_of_the_api_are_named(run, api):
    api.gpus = [{"pool": "ADA_24", "memory": 24, "price": {"serverless": "1.25"}}]
    assert "$1.25" in run(*DEPLOY).stdout
    api.has_endless_pages = True
    assert "its pages do not end" in run(*DEPLOY).stderr
    api.has_endless_pages, api.endpoints = False, [{"name": "tiny"}]
    assert "no id" in run(*DEPLOY).stderr


def card(pool, memory, price, **stock):
    return {
        "id": f"a card of {pool}",
        "pool": pool,
        "memory": memory,
        "price": {"serverless": price},
    } | stock


@pytest.mark.parametrize(
    "stock",
    [
        {"availability": "NONE"},
        {"cudaVersions": [{"version": "12.8", "available": True}]},
        {"dataCenters": [{"id": "US-KS-2", "availability": "HIGH"}]},
    ],
)
def test_a_pool_that_no_worker_could_get_is_passed_over(run, api, stock):
    api.gpus = [card("AMPERE_24", 24, 0.68, **stock), card("ADA_24", 24, 1.12)]
    run(*DEPLOY, "--yes", "--volume", "vol1")
    assert api.endpoints[0]["gpu"]["pools"] == ["ADA_24"]


@pytest.mark.parametrize(("price", "count"), [(1.3, 1), (1.5, 2)])
def test_fewer_gpus_win_if_they_cost_a_little_more(run, api, sparse_model, price, count):
    api.gpus = [card("AMPERE_16", 16, 0.58), card("AMPERE_48", 48, price)]
    run("deploy", sparse_model, *DEPLOY[2:], "--yes")
    assert api.endpoints[0]["gpu"]["count"] == count
