"""Start to first result on the CUDA path, with warm caches. The null GPU times the host's work."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import servers
from testbed.rehearsal.installation import PINNED
from testbed.rehearsal.stage import START_SECONDS, Stage
from testbed.sources import BUCKET, seaweedfs

ROW = "s to first result on the null GPU, archive {}"


def _ours(stage: Stage, *, publishes: bool = False, **variables: str | None) -> float:
    stage.clear_local_disk()
    job = {"openai_route": "/v1/completions", "openai_input": servers.FIRST_REQUEST}
    started = time.monotonic()
    with stage.endpoint(TRITON_CACHE_DIR=None, **variables) as endpoint:
        reply = endpoint.runsync(job, START_SECONDS)
        seconds = time.monotonic() - started
        assert reply["status"] == "COMPLETED", reply
        if publishes:
            endpoint.wait_log("start-up cache published", 300)
        else:
            assert "Directly load AOT compilation" in endpoint.log
    return seconds


def _baseline(stage: Stage, model: str) -> float:
    """It keeps its whole home and temporary folder, so every cache that it has."""
    (home := stage.folder / "vllm").mkdir(exist_ok=True)
    variables = stage.variables(HOME=str(home), TMPDIR=str(home), TRITON_CACHE_DIR=None)
    python = str(stage.installation.python)
    with servers.vllm_server(python, model, {"load_format": "dummy"}, variables) as server:
        return server.seconds_to_first_result


def measure(rounds: int) -> Iterator[tuple[str, str, float]]:
    """Yields row, side and seconds."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as objects:
        stage = Stage(PINNED, Path(folder))
        model = stage.model("llama")
        _baseline(stage, model)
        _ours(stage, publishes=True, MODEL_NAME=model)
        archives = stage.volume / "vllm-worker" / "startup"
        with seaweedfs(Path(objects)) as s3:
            s3.upload("caches/v1", {path.name: path for path in archives.glob("v1/*.gz")})
            bare = {"BASE_PATH": "/nonexistent"}
            homes = {
                "on the volume": {},
                "in a bucket": {
                    **bare,
                    **s3.environment,
                    "STARTUP_CACHE_HOME": f"s3://{BUCKET}/caches",
                },
                "in the image": {**bare, "STARTUP_CACHE_HOME": str(archives)},
            }
            for _ in range(rounds):
                baseline = _baseline(stage, model)
                for place, variables in homes.items():
                    yield ROW.format(place), "baseline", baseline
                    yield ROW.format(place), "ours", _ours(stage, MODEL_NAME=model, **variables)
