from collections.abc import Iterator

import pytest

from testbed.harness import Endpoint
from testbed.tokenizers import template_with_tools


@pytest.fixture(scope="session")
def endpoint() -> Iterator[Endpoint]:
    """One real worker, shared by every test that leaves it as it found it."""
    with Endpoint(
        ENABLE_AUTO_TOOL_CHOICE="true",
        TOOL_CALL_PARSER="hermes",
        CUSTOM_CHAT_TEMPLATE=template_with_tools(),
    ) as running:
        yield running.wait_ready()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    def shares_the_worker(item: pytest.Item) -> bool:
        return "endpoint" in getattr(item, "fixturenames", ())

    for item in items:
        if shares_the_worker(item):
            item.add_marker(pytest.mark.engine)
        # Tests that share a worker, as those of one file may, must run in one process.
        group = "shared" if shares_the_worker(item) else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    # The shared worker lives to the end of the run. Starting it last keeps to one engine at a time.
    items.sort(key=shares_the_worker)


@pytest.fixture
def anyio_backend() -> str:
    return "asyncio"
