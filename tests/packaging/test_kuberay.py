"""The KubeRay example, as far as it can be checked with no cluster and no GPU."""

import sys
from pathlib import Path

import yaml

from testbed.harness import ROOT, worker_environment
from testbed.made_up_models import read, tiny_model
from testbed.sources import Hub
from tests.packaging.support import output_of
from vllm_worker.image.steps import RAY_VERSION
from vllm_worker.settings import check_listener, load_settings
from vllm_worker.vllm_facts.facts import load_facts

CLUSTER, SERVICE = yaml.safe_load_all((ROOT / "deploy" / "kuberay-deepseek-r1.yaml").read_text())
HEAD = CLUSTER["spec"]["headGroupSpec"]["template"]["spec"]
[GROUP] = CLUSTER["spec"]["workerGroupSpecs"]
NODE = GROUP["template"]["spec"]
ENGINE_PATH = """
import os
from vllm_worker.vllm_facts.facts import load_facts
from vllm_worker.startup.models.model_files import resolve_models
from vllm_worker.settings import load_settings
print(resolve_models(load_settings(os.environ, load_facts()), load_facts()).flags["model"])
"""


def variables(container):
    return {
        variable["name"]: variable.get("value", "from-a-secret") for variable in container["env"]
    }


def gpus(pod):
    return pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]


def test_the_heads_settings_are_sound_and_use_every_gpu():
    environ = variables(HEAD["containers"][0]) | {"KUBERNETES_SERVICE_HOST": "cluster"}
    settings = load_settings(environ, load_facts())
    check_listener(settings)
    assert settings.api_key
    assert settings.warnings == ()
    assert settings.flags["distributed_executor_backend"] == "ray"
    assert settings.flags["tensor_parallel_size"] == gpus(HEAD) + GROUP["replicas"] * gpus(NODE)
    assert (settings.host, settings.port) == ("0.0.0.0", SERVICE["spec"]["ports"][0]["targetPort"])
    assert CLUSTER["spec"]["rayVersion"] == RAY_VERSION


def test_every_container_sees_the_same_settings_and_folders():
    first, *others = (c for pod in (HEAD, NODE) for c in pod["initContainers"] + pod["containers"])
    for key in ("image", "env", "volumeMounts"):
        assert all(other[key] == first[key] for other in others)
    mounts = {mount["name"]: mount["mountPath"] for mount in first["volumeMounts"]}
    assert mounts["models"] == variables(first)["BASE_PATH"]
    assert f"LOCAL_CACHE_DIR={mounts['cache']} " in (ROOT / "Dockerfile").read_text()


def test_the_init_container_alone_makes_the_folder_that_the_head_will_name(tmp_path):
    [fetch] = NODE["initContainers"]
    program, *arguments = fetch["command"]
    files, environments = tiny_model(), {}
    with Hub() as hub:
        commit = hub.publish(variables(fetch)["MODEL_NAME"], files)
        for node in ("head", "node"):
            (tmp_path / node / "models").mkdir(parents=True)
            environments[node] = worker_environment(**variables(fetch)) | {
                "HF_ENDPOINT": hub.url,
                "MODEL_REVISION": commit,
                "BASE_PATH": str(tmp_path / node / "models"),
                "LOCAL_CACHE_DIR": str(tmp_path / node / "cache"),
            }
            for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE"):
                environments[node].pop(name, None)
            output_of(Path(sys.executable).with_name(program), *arguments, env=environments[node])

    on_head = output_of(sys.executable, "-c", ENGINE_PATH, env=environments["head"]).split()[-1]
    assert read(tmp_path / "node" / Path(on_head).relative_to(tmp_path / "head")) == files
