import shutil

import pytest

from testbed.rehearsal.families import FAMILIES
from testbed.rehearsal.installation import PINNED
from testbed.rehearsal.stage import Stage
from tests.rehearsal.matrix import GPUS, cases


def pytest_addoption(parser):
    add = parser.getgroup("rehearsal", "run these combinations in place of the usual").addoption
    add("--vllm", action="append", help=f"a release of vLLM (default: {PINNED})")
    add("--gpu", action="append", choices=list(GPUS), help="default: ada")
    add("--family", action="append", choices=list(FAMILIES), help="default: all")


def _choices(config):
    return [config.getoption(name, None) for name in ("--vllm", "--gpu", "--family")]


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        rows = cases(*_choices(metafunc.config))
        rows = [pytest.param(v, GPUS[gpu], f, id=f"{v}-{gpu}-{f}") for v, gpu, f in rows]
        metafunc.parametrize(("version", "gpus", "family"), rows)


def pytest_collection_modifyitems(config, items):
    if any(_choices(config)):
        items[:] = [item for item in items if "family" in item.fixturenames]


@pytest.fixture
def version():
    return PINNED


@pytest.fixture
def stage(version, tmp_path):
    yield Stage(version, tmp_path)
    shutil.rmtree(tmp_path, ignore_errors=True)  # FlashInfer and Inductor leave hundreds of MB
