"""An endpoint admits only hosts whose driver can run the image."""

import argparse
import json
import re

import pytest

from testbed.harness import ROOT
from testbed.made_up_models import REPO, config, tiny_model
from vllm_worker.client.image_contents import image_contents, release_option
from vllm_worker.engine.versions import TESTED
from vllm_worker.vllm_facts.facts import image_facts
from vllm_worker.vllm_facts.images import BASE_IMAGES, DEFAULT_RELEASE, NEWEST_RELEASE, release_of

DEPLOY = ("deploy", REPO, "--image", "you/worker:1", "--name", "tiny", "--yes")


def test_the_table_has_every_tested_release_and_the_dockerfiles_default():
    assert list(BASE_IMAGES) == [f"{major}.{minor}" for major, minor in TESTED]
    tag = re.search(r"ARG VLLM_VERSION=(\S+)", (ROOT / "Dockerfile").read_text())[1]
    assert release_of(tag) == DEFAULT_RELEASE
    checked = re.search(r"make check-vllm ARGS='(.*)'", (ROOT / ".ci" / "run").read_text())[1]
    assert list(map(release_of, checked.split())) == list(BASE_IMAGES)
    for release in (DEFAULT_RELEASE, NEWEST_RELEASE):
        assert release_of(image_facts(release).vllm_version) == release


@pytest.mark.parametrize(
    ("flag", "image", "release", "cuda", "warning"),
    [
        (None, "you/vllm-worker:1", "0.32", "13.0", ""),
        (None, "you/vllm-worker:0.36.0", "0.32", "13.0", ""),
        (None, "host:5000/vllm0.36/worker:1", "0.32", "13.0", ""),
        (None, "you/vllm-worker:1-vllm0.36", "0.36", "13.2", ""),
        (None, "you/worker:vllm-v0.36.0-ray@sha256:ab", "0.36", "13.2", ""),
        ("v0.36.0", "you/worker:1", "0.36", "13.2", ""),
        ("0.34", "you/worker:vllm0.36", "0.34", "13.0", "checked against vLLM 0.36"),
        ("0.35.1", "you/worker:1", "0.35", "13.2", "checked against vLLM 0.36"),
        ("0.99", "you/worker:1", "0.99", "13.2", "untested"),
    ],
)
def test_the_flag_or_else_the_tag_names_the_release(flag, image, release, cuda, warning):
    found = image_contents(flag and release_option(flag), image)
    assert (found.release, found.cuda) == (release, cuda)
    assert [warning in text for text in found.warnings()] == [True] * bool(warning)


@pytest.mark.parametrize("text", ["latest", "36", "0.31.0", ""])
def test_a_release_that_the_worker_cannot_have_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        release_option(text)


@pytest.mark.parametrize(
    ("before", "is_forced", "change"),
    [
        ({}, False, {"minCudaVersion": "13.2"}),
        ({"minCudaVersion": "13.0"}, False, {"minCudaVersion": "13.2"}),
        ({"minCudaVersion": "13.2"}, False, None),
        ({"minCudaVersion": "13.10"}, False, None),
        ({"minCudaVersion": "13.4"}, True, {"minCudaVersion": "13.2"}),
        ({"allowedCudaVersions": ["13.2", "13.3"]}, False, None),
        ({"allowedCudaVersions": ["13.0", "13.3"]}, False, {"allowedCudaVersions": ["13.3"]}),
        (
            {"allowedCudaVersions": ["12.8", "12.9"]},
            False,
            {"minCudaVersion": "13.2", "allowedCudaVersions": []},
        ),
    ],
)
def test_an_update_shuts_out_old_hosts_and_keeps_a_stricter_limit(
    run, api, before, is_forced, change
):
    gpu = {
        "pools": ["ADA_24"],
        "count": 1,
        "minCudaVersion": "",
        "allowedCudaVersions": [],
    } | before
    api.endpoints.append({"id": "ep0", "name": "tiny", "gpu": dict(gpu)})
    run(*DEPLOY, "--vllm", "0.36", *(["--cuda", "13.2"] if is_forced else []))
    assert {key: api.endpoints[0]["gpu"][key] for key in gpu} == gpu | (change or {})
    assert ("gpu" in api.writes[0][1]) == bool(change)


def test_a_model_that_only_the_newest_release_knows_moves_the_endpoint_to_its_cuda(run, api, hub):
    assert "taken to hold vLLM 0.32" in run(*DEPLOY).stdout
    old, new = image_facts(), image_facts(NEWEST_RELEASE)
    architecture = min(n for n in new.architectures - old.architectures if "CausalLM" in n)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 256}
    files = {"config.json": config(model_type="brand_new", architectures=[architecture], **sizes)}
    hub.publish(REPO, tiny_model() | files)
    assert "pass --vllm 0.36" in run(*DEPLOY).stderr

    done = run(*DEPLOY, "--vllm", "v0.36.0")
    assert "gpu.min_cuda: 13.0 -> 13.2" in done.stdout, done.said
    assert api.endpoints[0]["gpu"]["minCudaVersion"] == "13.2"
    plan = json.loads(run("plan", REPO, "--json", "--vllm", "0.36").stdout)
    assert (plan["min_cuda_version"], plan["warnings"]) == ("13.2", [])
