import os
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_worker.errors import Blame, WorkerError
from vllm_worker.system.local_disk import default_local_cache_dir
from vllm_worker.vllm_facts import facts as facts_module
from vllm_worker.vllm_facts.facts import load_facts


def test_facts_hold_what_the_other_packages_ask_of_them(facts):
    assert {"temperature", "max_tokens"} <= facts.sampling_params
    assert facts.request_fields["/v1/completions"]["stop"] == {"string", "array", "null"}
    assert facts.request_fields["/v1/chat/completions"]["messages"] == {"array"}
    assert "LlamaForCausalLM" in facts.architectures
    assert "llama" in facts.model_types
    assert "VLLM_PORT" in facts.variables


@pytest.fixture
def children(facts, monkeypatch, tmp_path):
    """Empty caches, and a record of each child in place of its import of vLLM."""
    name = f"facts-{facts_module.FORMAT}-{facts_module._installation_key()}.json"
    folders = facts_module._folders(os.environ)
    answer = next(path for folder in folders if (path := folder / name).exists()).read_bytes()
    started = []

    def run(command, env, **_):
        started.append(env)
        return subprocess.CompletedProcess(command, 0, answer, b"")

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "prefix"))
    monkeypatch.setenv("LOCAL_CACHE_DIR", str(tmp_path / "local"))
    return started


def test_vllm_is_asked_once_and_without_the_deployments_variables(facts, children, monkeypatch):
    monkeypatch.setenv("VLLM_PORT", "tcp://127.0.0.1:80")
    assert load_facts() == load_facts() == facts
    [environ] = children
    assert "VLLM_PORT" not in environ


def test_a_damaged_cache_or_another_version_is_asked_again(facts, children, monkeypatch, tmp_path):
    load_facts()
    [cached] = tmp_path.rglob("*.json")
    cached.write_text(cached.read_text()[:100])
    assert load_facts() == facts
    monkeypatch.setattr(facts_module, "_installed", lambda package: [f"{package}-99"])
    load_facts()
    assert len(children) == 3


def test_an_unwritable_prefix_falls_back_to_the_local_cache(facts, children, tmp_path):
    (tmp_path / "prefix").touch()
    assert load_facts() == load_facts() == facts
    assert len(children) == len(list((tmp_path / "local").iterdir())) == 1


def test_a_vllm_that_does_not_fit_is_named(monkeypatch, tmp_path):
    for package in ("vllm", "vllm-0.9.0.dist-info"):
        (tmp_path / package).mkdir()
    (tmp_path / "vllm" / "__init__.py").write_text("raise ImportError('no such seam')")
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(WorkerError, match=r"vllm-0\.9\.0.*no such seam") as caught:
        load_facts()
    assert (caught.value.code, caught.value.blame) == ("vllm_unsupported", Blame.DEPLOYMENT)


def test_a_user_without_a_home_still_has_a_cache_folder():
    assert default_local_cache_dir({"HOME": "/home/me"}) == Path("/home/me/.cache/vllm-worker")
    assert not default_local_cache_dir({"HOME": "/"}).is_relative_to("/.cache")
