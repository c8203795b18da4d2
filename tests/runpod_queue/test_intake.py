import asyncio
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_worker.runpod_queue.intake import read_jobs, split_unchecked

TEXT = st.text('a"\\{}[],: \n\ud800é', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
)
JOBS = st.dictionaries(TEXT | st.just("input"), VALUES, min_size=1, max_size=4)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(JOBS, max_size=3) | JOBS, st.sampled_from([None, 1]))
def test_either_way_of_cutting_a_reply_gives_what_reading_it_whole_gives(jobs, indent):
    reply, expected = (
        json.dumps(jobs, indent=indent).encode(),
        jobs if type(jobs) is list else [jobs],
    )
    cut = split_unchecked(reply)
    assert [{name: json.loads(text) for name, text in job.items()} for job in cut] == expected
    assert asyncio.run(read_jobs(reply)) == expected
