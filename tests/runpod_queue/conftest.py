import asyncio
import contextlib
from collections.abc import AsyncIterator

import pytest

from tests.runpod_queue.rig import Rig


@pytest.fixture
async def rig(monkeypatch: pytest.MonkeyPatch) -> AsyncIterator[Rig]:
    rig = Rig()
    await rig.endpoint.start()
    for name, value in rig.endpoint.worker_variables("w").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield rig
    if rig.task:
        rig.task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await rig.task
    await rig.endpoint.close()
