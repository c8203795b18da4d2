"""The guards reach every process of the engine, or the start is refused."""

import os

import pytest
from fastapi import APIRouter, FastAPI, __version__

from vllm_worker.engine import child_faults, faults, plugin
from vllm_worker.engine.child_faults import Cause
from vllm_worker.engine.faults import explain_start_failure, root_cause
from vllm_worker.engine.routes import flatten_routes, methods_by_path
from vllm_worker.errors import WorkerError


@pytest.fixture
def installs(monkeypatch):
    calls = []
    monkeypatch.setattr(plugin, "_install", lambda: calls.append("installed"))
    monkeypatch.setattr(plugin, "die_with_parent", lambda: None)
    monkeypatch.setattr(plugin, "_is_loaded", False)
    monkeypatch.setattr(child_faults, "_reports", None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    for name in ("VLLM_PLUGINS", child_faults._FILE_VARIABLE):
        os.environ.pop(name, None)
    return calls


@pytest.mark.parametrize(
    ("owners", "expected"),
    [
        (None, None),
        ("", "vllm_worker"),
        ("mine", "mine,vllm_worker"),
        ("my_vllm_worker", "my_vllm_worker,vllm_worker"),
        ("vllm_worker,mine", "vllm_worker,mine"),
    ],
)
def test_an_owners_list_of_plugins_gains_ours(installs, owners, expected):
    if owners is not None:
        os.environ["VLLM_PLUGINS"] = owners
    plugin.prepare_for_children()
    assert (os.environ.get("VLLM_PLUGINS"), installs) == (expected, ["installed"])


def test_a_process_without_the_plugin_refuses_the_start(installs, monkeypatch):
    child_faults.collect()
    monkeypatch.setattr(child_faults, "is_child", lambda: True)
    with pytest.raises(WorkerError):
        plugin.require_loaded()
    vllms = RuntimeError("Engine core initialization failed. See root cause above.")
    error = explain_start_failure(root_cause(vllms, child_faults.causes()))
    assert error.code == "vllm_unsupported"
    assert "did not load the plugin vllm_worker" in error.message
    assert "pip install" in error.hint


def test_a_vllm_of_someone_else_is_left_alone_until_it_asks_for_our_hooks(installs):
    plugin.load()
    assert installs == []
    plugin.require_loaded()
    assert installs == ["installed"]


@pytest.mark.parametrize(
    ("version", "is_ours", "code"),
    [
        ("0.99.0", True, "vllm_unsupported"),
        ("0.99.0", False, "engine_start_failed"),
        ("0.32.0", True, "engine_start_failed"),
    ],
)
def test_a_name_that_our_code_misses_on_an_untested_vllm_is_not_the_owners_fault(
    monkeypatch, version, is_ours, code
):
    monkeypatch.setattr(faults, "vllm_version", lambda: version)
    cause = Cause(("AttributeError",), "'AsyncLLM' object has no attribute 'renderer'", is_ours)
    assert explain_start_failure(cause).code == code


def test_the_routes_of_an_included_router_are_found():
    app, router = FastAPI(), APIRouter()
    router.add_api_route("/v1/completions", lambda: None, methods=["POST"])
    app.include_router(router)
    flatten_routes(app)
    assert methods_by_path(app)["/v1/completions"] == {"POST"}


def test_an_app_without_routes_refuses_the_start():
    with pytest.raises(WorkerError, match=f"vllm_unsupported: With FastAPI {__version__}, "):
        flatten_routes(FastAPI())
