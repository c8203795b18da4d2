import pytest

from vllm_worker.errors import WorkerError
from vllm_worker.settings import load_settings
from vllm_worker.startup.compile_cache.archive_stores import FolderStore
from vllm_worker.startup.compile_cache.cache import StartupCache
from vllm_worker.startup.compiling import choose_compiling
from vllm_worker.vllm_facts.facts import image_facts

OFF = {"compilation_config": {"mode": 0}}
EXPERTS = {"num_experts": 128}


def flags_for(config=None, *, has_store=False, has_failed=False, **variables):
    settings = load_settings({"MODEL_NAME": "acme/model", **variables}, image_facts())
    choice = choose_compiling(
        settings,
        settings.flags,
        config or {},
        has_archive_store=has_store,
        has_failed_without=has_failed,
    )
    return choice.flags(settings.flags)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, OFF),
        ({"TORCH_COMPILE": "auto"}, OFF),
        ({"has_store": True}, {}),
        ({"has_failed": True}, {}),
        ({"TORCH_COMPILE": "true"}, {}),
        ({"TORCH_COMPILE": "false", "has_store": True, "has_failed": True}, OFF),
        ({"OPTIMIZATION_LEVEL": "3"}, {}),
        ({"COMPILATION_CONFIG": '{"custom_ops": ["all"]}'}, {}),
        ({"PERFORMANCE_MODE": "throughput"}, {}),
        ({"NNODES": "2", "MASTER_ADDR": "127.0.0.1"}, {}),
        ({"config": EXPERTS, "TENSOR_PARALLEL_SIZE": "2"}, OFF),
        ({"config": EXPERTS, "TENSOR_PARALLEL_SIZE": "4"}, {}),
        ({"TENSOR_PARALLEL_SIZE": "4"}, OFF),
        (
            {"TORCH_COMPILE": "false", "COMPILATION_CONFIG": '{"custom_ops": ["all"]}'},
            {"compilation_config": {"custom_ops": ["all"], "mode": 0}},
        ),
    ],
)
def test_a_model_is_compiled_only_where_that_pays(caplog, case, expected):
    caplog.set_level("INFO")
    assert flags_for(**case) == expected
    assert f"torch.compile is {'off' if expected else 'left to vLLM'}, because" in caplog.text


@pytest.mark.parametrize(
    ("wish", "name", "value"),
    [
        ("true", "ENFORCE_EAGER", "true"),
        ("true", "OPTIMIZATION_LEVEL", "0"),
        ("true", "COMPILATION_CONFIG", '{"mode": "none"}'),
        ("false", "COMPILATION_CONFIG", '{"mode": 3}'),
    ],
)
def test_settings_that_contradict_each_other_are_refused(wish, name, value):
    with pytest.raises(WorkerError, match=f"TORCH_COMPILE contradicts {name}"):
        flags_for(TORCH_COMPILE=wish, **{name: value})


def test_a_store_counts_if_it_can_be_written_or_has_the_archive(tmp_path, monkeypatch):
    assert not StartupCache(tmp_path / "disk", tmp_path / "absent", "key").outlasts_this_worker("m")
    cache = StartupCache(tmp_path / "disk", tmp_path, "key")
    assert cache.outlasts_this_worker("m")
    monkeypatch.setattr(FolderStore, "can_store", lambda _: False)
    assert not cache.outlasts_this_worker("m")
    cache.archive("m").touch()
    assert cache.outlasts_this_worker("m")
