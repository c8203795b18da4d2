"""A first start on the null GPU: no volume, an empty disk and cold caches on both sides."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import servers
from testbed.harness import shared_client
from testbed.rehearsal.installation import PINNED
from testbed.rehearsal.stage import Stage

START = "s to first result on the null GPU, no volume and cold caches, {}"
STALL = "s of a stream's longest stall in the first minute, on the null GPU"
# Compiling time depends on these two sizes of Qwen3-8B, and hardly on its width.
SIZES = {"num_hidden_layers": 36, "vocab_size": 151936}
FAMILIES = {"qwen3": "Qwen3", "awq": "AWQ", "fp8": "FP8", "qwen3moe": "mixture of experts"}
_COLD = {"TRITON_CACHE_DIR": None, "BASE_PATH": "/nonexistent"}
_ARRIVALS = (
    {"temperature": 0},
    {"seed": 1, "top_p": 0.9},
    {"top_p": 0.8},
    {"top_p": 0.8, "top_k": 20, "seed": 2},
)


@contextlib.contextmanager
def _ours(stage: Stage, model: str) -> Iterator[tuple[float, str]]:
    stage.clear_local_disk()
    started = time.monotonic()
    with stage.endpoint(MODEL_NAME=model, **_COLD) as endpoint:
        url = f"{endpoint.url}/openai"
        with shared_client(url) as client:
            client.post("/v1/completions", json=servers.FIRST_REQUEST).raise_for_status()
        seconds = time.monotonic() - started
        assert "Graph capturing finished" in endpoint.log
        yield seconds, url


@contextlib.contextmanager
def _baseline(stage: Stage, model: str) -> Iterator[tuple[float, str]]:
    with tempfile.TemporaryDirectory() as home:
        variables = stage.variables(HOME=home, TMPDIR=home, **_COLD)
        python = str(stage.installation.python)
        with servers.vllm_server(python, model, {"load_format": "dummy"}, variables) as server:
            yield server.seconds_to_first_result, server.url


def longest_stall(url: str, seconds: float) -> float:
    """The longest wait for a top-p stream's next event, while other jobs arrive in bursts."""
    end = time.monotonic() + seconds
    long_job = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "top_p": 0.9}
    with shared_client(url) as client, ThreadPoolExecutor(16) as pool:

        def send(options: dict[str, float]) -> None:
            body = {"prompt": "Hello", "max_tokens": 16, "ignore_eos": True, **options}
            client.post("/v1/completions", json=body).raise_for_status()

        def send_bursts() -> None:
            kinds = itertools.cycle(_ARRIVALS)
            for count in itertools.cycle((1, 2, 5, 15)):
                list(pool.map(send, list(itertools.islice(kinds, count))))
                time.sleep(0.5)
                if time.monotonic() > end:
                    return

        bursts = pool.submit(send_bursts)
        times = [time.monotonic()]
        while times[-1] < end:
            with client.stream(
                "POST", "/v1/completions", json=long_job | {"stream": True}
            ) as reply:
                times += [time.monotonic() for _ in reply.raise_for_status().iter_lines()]
        bursts.result()
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def measure(rounds: int) -> Iterator[tuple[str, str, float]]:
    """Yields row, side and seconds. The baseline is slow, so only Qwen3 gets several rounds."""
    with tempfile.TemporaryDirectory() as folder:
        stage = Stage(PINNED, Path(folder))
        for place, family in enumerate([*FAMILIES, *["qwen3"] * (rounds - 1)]):
            model = stage.model(family, **SIZES)
            for side, start in (("ours", _ours), ("baseline", _baseline)):
                with start(stage, model) as (seconds, url):
                    yield START.format(FAMILIES[family]), side, seconds
                    if place == 0:
                        yield STALL, side, longest_stall(url, 60)
