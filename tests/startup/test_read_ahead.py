from vllm_worker.startup.models import read_ahead as module
from vllm_worker.startup.models.read_ahead import read_ahead, spare_memory
from vllm_worker.system import host_memory


def test_every_byte_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_BLOCK_BYTES", 10)
    monkeypatch.setattr(module, "_STRETCH_BYTES", 40)
    files = [tmp_path / "a", tmp_path / "b"]
    for file, size in zip(files, (125, 40), strict=True):
        file.write_bytes(bytes(size))
    assert read_ahead(files, budget=165) == 165
    assert read_ahead(files, budget=164) == 0


def test_a_file_that_cannot_be_read_is_left_to_the_engine(tmp_path):
    assert read_ahead([tmp_path / "absent"], budget=100) == 0


def test_the_containers_limit_bounds_the_budget(tmp_path, monkeypatch):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limited").write_text("1000\n")
    limits = [tmp_path / "unlimited", tmp_path / "limited"]
    monkeypatch.setattr(host_memory, "_CGROUP_LIMITS", limits)
    monkeypatch.setattr(module, "_RESERVED_BYTES", 100)
    assert spare_memory() == 900
