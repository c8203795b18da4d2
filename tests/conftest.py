"""The workers that several test files share, and the order in which tests run.

An engine takes 10 to 20 seconds to start, so use one of these workers wherever its settings will
do, and leave it as you found it. One test for each worker is marked `fatal`. That test runs after
all the others that use the worker, and ends it.
"""

import gc
import logging
import os
import sys
from collections.abc import Iterator

import pytest

from testbed.harness import ROOT, Endpoint
from testbed.real_models import small_model
from testbed.tokenizers import template_with_tools
from tests.support import MADE_UP_TOKEN

pytest.register_assert_rewrite("tests.parity.comparison")

# The sweep over model families runs only when it is named, as `make parity` does.
collect_ignore = ["parity"]

SHARED_WORKERS = ("endpoint", "small_worker", "limited_worker")


@pytest.fixture(scope="session")
def endpoint() -> Iterator[Endpoint]:
    """A trained model, for tests that need text that makes sense."""
    with Endpoint(
        ENABLE_AUTO_TOOL_CHOICE="true",
        TOOL_CALL_PARSER="hermes",
        CUSTOM_CHAT_TEMPLATE=template_with_tools(),
    ) as running:
        yield running.wait_ready()


@pytest.fixture(scope="session")
def small_worker() -> Iterator[Endpoint]:
    """A random model of one layer, with the default limits. It is many times quicker."""
    with Endpoint(
        command=[sys.executable, str(ROOT / "tests/privacy/buggy_handler.py")],
        # The model is given as a folder, so the token is sent nowhere.
        MODEL_NAME=small_model(),
        HF_TOKEN=MADE_UP_TOKEN,
        SERVED_MODEL_NAME="public",
    ) as running:
        yield running.wait_ready()


@pytest.fixture(scope="session")
def limited_worker() -> Iterator[Endpoint]:
    """The same model, with limits that a small job can reach."""
    with Endpoint(
        MODEL_NAME=small_model(),
        MAX_JOB_TOKENS="1000",
        MAX_JOB_LOGPROBS="100",
        MAX_JOB_MESSAGES="2",
    ) as running:
        yield running.wait_ready()


@pytest.fixture(autouse=True)
def log_reaches_caplog(monkeypatch: pytest.MonkeyPatch) -> None:
    """An earlier test may have given the log its own handler, or imported vLLM, which mutes it."""
    logger = logging.getLogger("vllm_worker")
    monkeypatch.setattr(logger, "propagate", True)
    logger.setLevel(logging.INFO)


@pytest.fixture
def anyio_backend() -> str:
    return "asyncio"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fatal: ends a shared worker, so it runs last on that one")
    # xdist would start with the groups that have the most tests, which are the quick ones.
    config.option.loadscopereorder = False
    # Imports make millions of objects and no garbage, and would spend a third of their time here.
    gc.set_threshold(100_000)
    # For torch in this process. Its threads spin when they wait for a core that an engine holds.
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Groups the tests that must run in one process, and puts the slow groups first.

    The quick groups then fill the gaps at the end, so that all processes finish together.
    """
    groups: dict[str, list[pytest.Item]] = {name: [] for name in SHARED_WORKERS}
    for item in items:
        shared = [name for name in SHARED_WORKERS if name in getattr(item, "fixturenames", ())]
        if len(shared) > 1:
            raise pytest.UsageError(f"{item.nodeid} may use only one of {' and '.join(shared)}")
        if shared:
            item.add_marker(pytest.mark.engine)
        # The tests of one file may share a worker of their own.
        name = shared[0] if shared else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(name))
        groups.setdefault(name, []).append(item)

    def is_quick(group: list[pytest.Item]) -> bool:
        return not any(item.get_closest_marker("engine") for item in group)

    items.clear()
    for group in sorted(groups.values(), key=is_quick):
        items += sorted(group, key=lambda item: item.get_closest_marker("fatal") is not None)
