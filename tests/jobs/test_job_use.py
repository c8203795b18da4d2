"""What the calls of one job hold and spend together, on the engine's side but with no engine."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_worker.engine.call import Call, current_call
from vllm_worker.engine.front import job_use
from vllm_worker.engine.front.job_use import Constraints, Totals
from vllm_worker.engine.front.media_turns import MediaTurns
from vllm_worker.errors import WorkerError
from vllm_worker.jobs import Presenter, Request
from vllm_worker.limits import JobLimits, Room

MILLION = 1_000_000


class Job:
    pass


class Peak:
    def __init__(self):
        self.now = self.most = 0

    async def hold(self, amount, turns=20):
        self.now += amount
        self.most = max(self.most, self.now)
        for _ in range(turns):
            await asyncio.sleep(0)
        self.now -= amount


def together(*works):
    async def main():
        async with asyncio.timeout(60):
            await asyncio.gather(*works)

    asyncio.run(main())


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 5)), max_size=20))
def test_a_room_lets_all_in_in_order_and_is_overfull_only_with_one_holder(visits):
    room, inside, order = Room(size=10), {}, []

    async def visit(number, size, turns):
        await room.enter(number, size=size)
        inside[number] = size
        order.append(number)
        assert sum(inside.values()) <= 10 or len(inside) == 1
        await Peak().hold(0, turns)
        del inside[number]
        room.leave(number)

    together(*(visit(number, *one) for number, one in enumerate(visits)))
    assert order == list(range(len(visits)))


@pytest.mark.parametrize("kind", ["tokens", "logprobs"])
def test_a_total_is_one_jobs_and_leaves_out_what_was_refused(kind):
    totals, job = Totals(JobLimits(max_job_tokens=10, max_job_logprobs=10)), Job()
    totals.spend(job, **{kind: 6})
    with pytest.raises(WorkerError, match=f"has 11 .*MAX_JOB_{kind.upper()}"):
        totals.spend(job, **{kind: 5})
    totals.spend(job, **{kind: 4})
    totals.spend(Job(), **{kind: 10})


def test_a_job_tries_two_constraints_at_a_time_and_holds_few_slow_ones(monkeypatch):
    clock, trying, holding = SimpleNamespace(now=0), Peak(), Peak()
    monkeypatch.setattr(job_use, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def check(constraint):
        await trying.hold(1, 2)
        clock.now += 10
        if constraint == "bad":
            raise WorkerError("invalid_request", "No.")

    async def ask(constraint):
        async with constraints.holding(job, constraint):
            await holding.hold(1, 200)

    async def ask_for_a_bad_one():
        with pytest.raises(WorkerError):
            await ask("bad")

    constraints, job = Constraints(check, JobLimits(max_grammar_seconds=30)), Job()
    together(*(ask_for_a_bad_one() for _ in range(3)), *(ask("slow") for _ in range(20)))
    assert trying.most == 2
    assert 2 <= holding.most <= 5


class Media:
    """Calls that go through the steps of one with a picture, and the most that they held."""

    def __init__(self):
        self.turns = MediaTurns(JobLimits(max_job_pixels=100 * MILLION), 100 * MILLION)
        self.fetches, self.decoded, self.tensors, self.files = Peak(), Peak(), Peak(), Peak()
        self.served = 0

    async def ask(self, job, pixels=1, tensor_bytes=1, file_bytes=1, fails=False):
        async def app(scope, receive, send):
            use = self.turns.use_of(current_call.get())
            async with use.fetching():
                await self.fetches.hold(1, 2)
            use.file_bytes = file_bytes
            async with use.decoding(pixels):
                await self.decoded.hold(pixels, 2)
            if fails:
                raise WorkerError("media_unreadable", "No.")
            use.prepared(0, tensor_bytes)
            await asyncio.gather(
                self.tensors.hold(tensor_bytes, 500), self.files.hold(file_bytes, 500)
            )
            self.served += 1

        request = Request(method="POST", path="/", route="/")
        await Call(app, request, Presenter(request, None), job=job).task


def test_a_batch_of_small_pictures_is_decoded_a_few_at_a_time_but_fills_the_engine():
    media, job = Media(), Job()
    together(*(media.ask(job, pixels=MILLION) for _ in range(40)))
    assert (media.fetches.most, media.decoded.most) == (8, 3 * MILLION)
    assert (media.served, media.tensors.most) == (40, 40)


def test_tensors_count_until_their_call_ends_however_small_the_picture():
    media, job = Media(), Job()
    together(*(media.ask(job, tensor_bytes=100 * MILLION) for _ in range(30)))
    assert media.served == 30
    assert 400 * MILLION <= media.tensors.most <= 700 * MILLION


def test_a_job_fetches_no_more_while_its_files_fill_their_room():
    media, job = Media(), Job()
    together(*(media.ask(job, file_bytes=50 * MILLION) for _ in range(30)))
    assert media.served == 30
    assert media.files.most <= (2 + 8) * 50 * MILLION


def test_all_jobs_decode_no_more_than_one_may_and_a_failed_call_gives_its_room_back():
    media, jobs = Media(), [Job() for _ in range(4)]
    together(
        *(
            media.ask(job, pixels=40 * MILLION, fails=number < 5)
            for number in range(10)
            for job in jobs
        )
    )
    assert (media.served, media.decoded.most) == (20, 80 * MILLION)
