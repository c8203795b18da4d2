import io
import threading

import pytest

from testbed.harness import wait_for
from vllm_worker.startup.models.read_ahead import read_ahead
from vllm_worker.system import host_memory, read_window
from vllm_worker.system.read_window import ReadWindow, Span


@pytest.fixture
def reads(monkeypatch):
    """Each read's file name, start and size, with blocks of 10 bytes."""
    seen, lock = [], threading.Lock()

    class Watched(io.FileIO):
        def readinto(self, buffer):
            with lock:
                seen.append((self.name.rpartition("/")[2], self.tell(), len(buffer)))
            return super().readinto(buffer)

    monkeypatch.setattr(read_window, "_BLOCK_BYTES", 10)
    monkeypatch.setattr(read_window, "open", lambda path, *_, **__: Watched(path), raising=False)
    return seen


def write(folder, **sizes):
    for name, size in sizes.items():
        (folder / name).write_bytes(bytes(size))
    return [folder / name for name in sizes]


def test_every_byte_is_read_once(tmp_path, reads):
    assert read_ahead(write(tmp_path, a=25, b=10), budget=100) == 35
    assert sorted(reads) == [("a", 0, 10), ("a", 10, 10), ("a", 20, 5), ("b", 0, 10)]


def test_of_weights_that_do_not_fit_those_that_are_loaded_first_are_read(tmp_path, reads):
    files = write(tmp_path, shard10=20, shard2=20)
    assert read_ahead(files, budget=-5) == 0
    assert read_ahead(files, budget=30) == 30
    assert sorted(reads) == [("shard10", 0, 10), ("shard2", 0, 10), ("shard2", 10, 10)]


def test_a_window_stays_near_its_reader_and_skips_what_that_has_passed(tmp_path, reads):
    [file] = write(tmp_path, a=200)
    with ReadWindow([Span(str(file), at, 5) for at in range(0, 200, 5)], width=20) as window:
        window.move_to(0, 10)
        wait_for(lambda: len(reads) == 3)
        window.move_to(100, 110)
        window.wait()
    assert sorted(start for _, start, _ in reads) == [0, 10, 20, 100, 110, 120]


def test_a_file_that_cannot_be_read_is_left_to_the_engine(tmp_path):
    assert read_ahead([tmp_path / "absent"], budget=100) == 0


def test_the_containers_limit_bounds_the_budget(tmp_path, monkeypatch):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limited").write_text("1000\n")
    limits = [tmp_path / "unlimited", tmp_path / "limited"]
    monkeypatch.setattr(host_memory, "_CGROUP_LIMITS", limits)
    monkeypatch.setattr(host_memory, "_RESERVED_BYTES", 100)
    assert host_memory.spare_memory() == 900
