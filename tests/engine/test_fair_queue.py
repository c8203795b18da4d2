"""The order in which the sequences of several jobs reach the engine, with no engine."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from vllm_worker.engine.front.fair_queue import FairQueue
from vllm_worker.engine.patches.spare_places import SHARES_ENGINE

pytestmark = pytest.mark.anyio


class Job:
    pass


class Core:
    """Records what it is given, and lists it in the order of vLLM's priority scheduler."""

    def __init__(self):
        self.requests = []

    async def add_request_async(self, request):
        self.requests.append(request)

    def order(self):
        return [one.request_id for one in sorted(self.requests, key=lambda one: one.priority)]


class Engine(contextlib.AsyncExitStack):
    def __init__(self):
        super().__init__()
        self.engine_core = Core()
        self.queue = FairQueue(self)

    async def send(self, job, name, choices=1):
        """The sequences stay unfinished until the engine is closed."""
        place = await self.enter_async_context(self.queue.place_for(job, choices))
        names = [f"{index}_{name}" for index in range(choices)] if choices > 1 else [name]
        for one in names:
            request = SimpleNamespace(request_id=one, priority=place)
            await self.engine_core.add_request_async(request)


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setenv(SHARES_ENGINE, "1")
    return Engine()


async def test_a_small_job_goes_ahead_of_all_but_two_prompts_of_a_large_one(engine):
    large = Job()
    for number in range(100):
        await engine.send(large, f"large{number}")
    await engine.send(Job(), "small")
    assert engine.engine_core.order()[:4] == ["large0", "large1", "small", "large2"]


async def test_the_choices_of_one_request_count_like_prompts(engine):
    await engine.send(Job(), "large", choices=50)
    await engine.send(Job(), "small")
    assert engine.engine_core.order()[:4] == ["0_large", "1_large", "small", "2_large"]


async def test_two_large_jobs_take_turns(engine):
    for name in "ab":
        job = Job()
        for number in range(5):
            await engine.send(job, f"{name}{number}")
    assert engine.engine_core.order()[4:] == ["a2", "b2", "a3", "b3", "a4", "b4"]


async def test_a_later_job_does_not_push_back_the_rest_of_an_earlier_one(engine):
    early, late = Job(), Job()
    places = [engine.queue.place_for(early, 1) for _ in range(60)]
    for number, place in enumerate(places):
        request = SimpleNamespace(request_id=f"early{number}", priority=await place.__aenter__())
        await engine.engine_core.add_request_async(request)
    for place in places[:50]:
        await place.__aexit__(None, None, None)
    del engine.engine_core.requests[:50]
    for number in range(40):
        await engine.send(late, f"late{number}")
    assert engine.engine_core.order().index("early59") <= 20


async def test_finished_and_failed_sequences_give_their_places_back(engine):
    job = Job()
    async with engine.queue.place_for(job, 30):
        pass
    with pytest.raises(RuntimeError):
        async with engine.queue.place_for(job, 30):
            raise RuntimeError
    async with engine.queue.place_for(job, 1) as place:
        assert place == 0


async def test_a_job_of_many_prompts_lets_the_event_loop_serve_others(engine):
    large = Job()
    sending = asyncio.gather(*(engine.send(large, f"large{number}") for number in range(1000)))
    await asyncio.sleep(0)
    await engine.send(Job(), "small")
    await sending
    assert [one.request_id for one in engine.engine_core.requests].index("small") <= 32


async def test_an_owners_scheduling_policy_keeps_its_priorities(monkeypatch):
    monkeypatch.delenv(SHARES_ENGINE, raising=False)
    engine = Engine()
    await engine.engine_core.add_request_async(SimpleNamespace(request_id="7_a", priority=1))
    assert (engine.queue.is_on, engine.engine_core.requests[0].priority) == (False, 1)
