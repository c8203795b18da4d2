"""The files of an adapter's chat template come with it, if they are its own and not too large."""

import pytest

from testbed.real_models import write_adapter
from vllm_worker.errors import WorkerError
from vllm_worker.store import Access
from vllm_worker.store.adapter_sources import AdapterSources, Base


@pytest.fixture
def sources(tmp_path):
    write_adapter(tmp_path / "shelf/mine")
    return AdapterSources([str(tmp_path / "shelf")], Access(None, {}), Base([], 64))


def test_the_template_is_copied_and_no_code_is(sources, tmp_path):
    for name in ("chat_template.jinja", "tokenization_mine.py"):
        (tmp_path / "shelf/mine" / name).write_text("{{ messages }}")
    sources.fetch(sources.find("mine"), copy := tmp_path / "copy")
    names = {path.name for path in copy.iterdir() if not path.name.startswith("adapter_")}
    assert names == {"chat_template.jinja"}


@pytest.mark.parametrize("target", ["notes.txt", "shelf/theirs.jinja"])
def test_a_template_may_not_be_a_link_out_of_its_adapters_folder(sources, tmp_path, target):
    (tmp_path / target).write_text("private")
    (tmp_path / "shelf/mine/chat_template.jinja").symlink_to(tmp_path / target)
    assert sources.find("mine") is None


def test_a_file_that_is_too_large_is_refused_before_it_is_copied(sources, tmp_path):
    (tmp_path / "shelf/mine/chat_template.jinja").write_text(" " * 4_000_001)
    with pytest.raises(WorkerError, match=r"chat_template\.jinja has 4,000,001 bytes"):
        sources.fetch(sources.find("mine"), tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
