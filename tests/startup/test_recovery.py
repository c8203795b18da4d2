"""What a failed start does to the shared start-up cache, and what is remembered of it."""

from dataclasses import replace

import pytest

from testbed.made_up_models import SHARDS, tiny_model, write
from testbed.sources import zero_some
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.startup.compile_cache.cache import StartupCache
from vllm_worker.startup.models.file_state import inputs_of
from vllm_worker.startup.recovery import Launch, Recovery

KILLED = WorkerError(Code.ENGINE_KILLED, "Killed.", "", Blame.HOST)
REFUSED = WorkerError(Code.ENGINE_START_FAILED, "Refused.", "", Blame.DEPLOYMENT)


@pytest.fixture
def host(tmp_path):
    """Makes the cache of a host on a volume that has an archive."""
    (tmp_path / "volume").mkdir()

    def cache_of(name):
        return StartupCache(tmp_path / name, tmp_path / "volume", "key")

    write(cache_of("first").folder, {"graph": b"compiled"})
    assert cache_of("first").publish("model", frozenset())
    return cache_of


def launch(cache, inputs=None):
    return Launch(
        flags={},
        chosen={},
        gpu_bytes=[],
        model_identity="model",
        inputs=inputs or {},
        cache=cache,
        cache_state=cache.restore("model"),
        is_early=False,
    )


@pytest.mark.parametrize(("error", "starts"), [(KILLED, 3), (REFUSED, 2)])
def test_a_host_that_fails_without_the_cache_too_leaves_it_to_the_others(host, error, starts):
    recovery, pauses, states = Recovery(), iter([0]), []

    def fail_for_good():
        while True:
            recovery.flags_for(attempt := launch(host("bad")))
            states.append(attempt.cache_state)
            recovery.pause_after(error, pauses, alone=True)
            assert host("bad").listing() == frozenset()
            assert host(f"other-{len(states)}").restore("model") == "hit"

    with pytest.raises(WorkerError):
        fail_for_good()
    assert states == ["hit", "skipped", "skipped"][:starts]
    assert host("later").restore("model") == host("bad").restore("model") == "hit"


def test_the_cache_is_set_aside_once_a_start_without_it_succeeds(host):
    recovery, cache = Recovery(), host("a")
    recovery.flags_for(launch(cache))
    assert recovery.pause_after(REFUSED, iter(()), alone=True) == 0
    recovery.flags_for(launch(cache))
    assert cache.archive("model").exists()
    recovery.note_success()
    assert host("b").restore("model") == cache.restore("model") == "miss"


@pytest.mark.parametrize(("succeeds", "then"), [(True, "miss"), (False, "hit")])
def test_nodes_try_without_the_cache_in_their_next_containers(host, succeeds, then):
    first, second, third = (replace(host(name), has_other_nodes=True) for name in "abc")
    recovery = Recovery()
    recovery.flags_for(launch(first))
    with pytest.raises(WorkerError):
        recovery.pause_after(REFUSED, iter(()), alone=False)
    assert first.archive("model").exists()
    recovery = Recovery()
    recovery.flags_for(attempt := launch(second))
    assert attempt.cache_state == "skipped"
    if succeeds:
        recovery.note_success()
    else:
        with pytest.raises(WorkerError):
            recovery.pause_after(REFUSED, iter(()), alone=False)
    assert third.restore("model") == then


@pytest.mark.parametrize(
    ("note", "flags"),
    [
        ({"max_num_seqs": 32, "enforce_eager": True}, {"max_num_seqs": 32, "enforce_eager": True}),
        ({"max_num_seqs": "many", "enforce_eager": 2, "trust_remote_code": True}, {}),
        ({"max_num_seqs": 0}, {}),
    ],
)
def test_only_savings_that_a_worker_could_have_noted_are_used(host, note, flags):
    attempt = launch(host("a"))
    attempt.cache.remember(attempt.subject, note)
    assert Recovery().flags_for(attempt) == flags


@pytest.mark.parametrize("mended", [f"model/{SHARDS[0]}", "model/helpers.py", "template.jinja"])
def test_a_refusal_is_remembered_only_until_any_file_is_mended(tmp_path, mended):
    folder = write(tmp_path / "model", tiny_model() | {"helpers.py": b"import nothing"})
    write(tmp_path, {"template.jinja": b"{{ messages"})
    flags = {"chat_template": str(tmp_path / "template.jinja"), "other": ["x" * 5000, "\0"]}
    recovery, cache = Recovery(), StartupCache(tmp_path / "local", None, "key")

    def start():
        return recovery.flags_for(launch(cache, inputs_of(flags, [folder])))

    start()
    with pytest.raises(WorkerError):
        recovery.pause_after(REFUSED, iter(()), alone=True)
    with pytest.raises(WorkerError, match="Refused"):
        start()
    zero_some(tmp_path / mended)
    assert start() == {}
