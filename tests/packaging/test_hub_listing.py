"""The RunPod Hub's form and tests, checked against the real settings and job parser."""

import json
import re

import pytest

from builder.environment import lock_path
from testbed.harness import ROOT
from tests.packaging.support import locked_versions
from vllm_worker.jobs import JobContext, parse_job
from vllm_worker.settings import load_settings
from vllm_worker.settings.model import OWN_VARIABLES
from vllm_worker.settings.names import ALIASES, flag_variables
from vllm_worker.vllm_facts.facts import load_facts

HUB = json.loads((ROOT / ".runpod" / "hub.json").read_text())["config"]
TESTS = json.loads((ROOT / ".runpod" / "tests.json").read_text())
FORM = {field["key"]: field["input"] for field in HUB["env"]}
TEST_VARIABLES = {pair["key"]: pair["value"] for pair in TESTS["config"]["env"]}
DEFAULTS = {key: field.get("default", "") for key, field in FORM.items()}
MODEL = {"MODEL_NAME": "org/model"}

# CUDA_VERSION and torch_cuda_arch_list in docker/Dockerfile of each release's source archive.
_KERNELS = ("7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "11.0", "12.0")
IMAGES = {
    "v0.32.0": ("13.0", _KERNELS),
    "v0.33.0": ("13.0", _KERNELS),
    "v0.34.0": ("13.0", _KERNELS),
    "v0.35.0": ("13.2", _KERNELS),
}
IMAGE_TAG = re.search(r"ARG VLLM_VERSION=(\S+)", (ROOT / "Dockerfile").read_text())[1]
# RunPod's pools, with the compute capabilities of their GPUs.
POOLS = {
    "AMPERE_16": {"8.6", "8.9"},
    "AMPERE_24": {"8.6", "8.9"},
    "ADA_24": {"8.9"},
    "ADA_32_PRO": {"12.0"},
    "AMPERE_48": {"8.6"},
    "ADA_48_PRO": {"8.9"},
    "AMPERE_80": {"8.0"},
    "ADA_80_PRO": {"9.0"},
    "BLACKWELL_96": {"12.0"},
    "HOPPER_141": {"9.0"},
    "BLACKWELL_180": {"10.0"},
}


def settings_from(values):
    environ = {key: v if isinstance(v, str) else json.dumps(v) for key, v in values.items()}
    settings = load_settings({"RUNPOD_ENDPOINT_ID": "hub", **environ}, load_facts())
    assert settings.warnings == ()
    return settings


def test_every_variable_in_the_listing_is_a_setting():
    own = {name for variable in OWN_VARIABLES.values() for name in variable.names.split()}
    known = own | set(ALIASES) | set(flag_variables(load_facts()))
    assert len(FORM) == len(HUB["env"])
    assert FORM.keys() | TEST_VARIABLES.keys() <= known


def test_an_untouched_form_changes_no_default_but_runpods_time_limit():
    untouched, bare = settings_from(DEFAULTS | MODEL), settings_from(MODEL)
    assert untouched.init_timeout == bare.startup_timeout  # RunPod waits as long as the worker
    for field in OWN_VARIABLES.keys() - {"init_timeout"}:
        assert getattr(untouched, field) == getattr(bare, field)
    for name in untouched.flags.keys() - bare.flags.keys():
        assert untouched.flags[name] is False


def test_every_choice_in_the_form_is_honoured():
    fields = {variable.names.split()[0]: field for field, variable in OWN_VARIABLES.items()}
    choices = [(key, option["value"]) for key in FORM for option in FORM[key].get("options", ())]
    assert choices
    for key, value in choices:
        assert getattr(settings_from(MODEL | {key: value}), fields[key]) == value


@pytest.mark.parametrize("preset", HUB["presets"], ids=lambda preset: preset["name"])
def test_presets_fill_fields_of_the_form_with_sound_values(preset):
    assert preset["defaults"].keys() <= FORM.keys()
    assert settings_from(DEFAULTS | preset["defaults"]).model == preset["defaults"]["MODEL_NAME"]


@pytest.mark.parametrize("case", TESTS["tests"], ids=lambda case: case["name"])
def test_hub_tests_are_jobs_that_the_worker_accepts(case):
    settings = settings_from(TEST_VARIABLES)
    routes = dict.fromkeys(("/v1/completions", "/v1/chat/completions"), frozenset({"POST"}))
    context = JobContext(
        served_model=settings.model,
        routes=routes,
        facts=load_facts(),
        native_stream_format=settings.native_stream_format,
        raw_openai_output=settings.raw_openai_output,
        allowed_routes=settings.allowed_routes,
        has_chat_template=True,
    )
    assert json.loads(parse_job(case["input"], context).body)["model"] == settings.model


def test_hosts_have_the_cuda_that_the_locked_torch_needs():
    needed = ".".join(locked_versions(lock_path("gpu"))["cuda-toolkit"].split(".")[:2])
    assert min(HUB["allowedCudaVersions"]) == needed
    assert TESTS["config"]["allowedCudaVersions"] == HUB["allowedCudaVersions"]


def test_every_cuda_from_the_images_own_to_the_newest_is_allowed():
    """RunPod matches each entry exactly, and a driver runs whatever an older CUDA built."""
    major, oldest = IMAGES[IMAGE_TAG][0].split(".")
    newest = locked_versions(lock_path("gpu"))["cuda-bindings"].split(".")[1]
    minors = range(int(oldest), int(newest) + 1)
    assert HUB["allowedCudaVersions"] == [f"{major}.{minor}" for minor in minors]


def test_every_pool_that_the_image_has_kernels_for_is_offered():
    runs_on = [pool for pool, needs in POOLS.items() if needs <= set(IMAGES[IMAGE_TAG][1])]
    assert sorted(HUB["gpuIds"].split(",")) == sorted(runs_on)
