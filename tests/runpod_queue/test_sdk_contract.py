"""What platform/sdk.py relies on in the SDK. Pass these before adding to TESTED_VERSIONS."""

import asyncio
import json
import subprocess
import sys
from typing import Any

import pytest
from aiohttp import test_utils, web

from testbed.harness import ROOT, Endpoint, error_of, worker_environment
from testbed.scripted_worker import COMMAND, kill_worker
from vllm_worker import runpod_queue
from vllm_worker.emulator.worker_api import ChunkFault
from vllm_worker.runpod_queue import sdk


def python(code: str, **variables: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-c", code],
        env=worker_environment(**variables),
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_the_version_that_we_accept_is_the_installed_and_pinned_one() -> None:
    assert runpod_queue.sdk_version_fault() is None
    assert f'"runpod=={sdk.VERSION}"' in (ROOT / "pyproject.toml").read_text()


def test_the_loop_loads_no_heavy_module_and_leaves_the_sdk_importable() -> None:
    result = python("""
import asyncio, sys
from vllm_worker.runpod_queue.sdk import Sdk
assert not {"runpod", "aiohttp", "requests"} & sys.modules.keys()
async def load():
    async with Sdk(): pass
asyncio.run(load())
assert not {"runpod", "paramiko", "boto3", "cpuinfo", "fastapi"} & sys.modules.keys()
import runpod
assert runpod.Endpoint and runpod.serverless.modules.rp_job.rp_debugger.get_debugger_output
""")
    assert result.returncode == 0, result.stderr


def test_our_posts_equal_the_sdks_own(monkeypatch: pytest.MonkeyPatch) -> None:
    seen: list[Any] = []

    async def record(request: web.Request) -> web.Response:
        seen.append((request.path_qs, dict(request.headers), await request.read()))
        return web.Response()

    async def post_both_ways() -> None:
        app = web.Application()
        app.router.add_post("/{path:.*}", record)
        async with test_utils.TestServer(app, host="127.0.0.1") as server:
            origin = f"http://127.0.0.1:{server.port}"
            monkeypatch.setenv("RUNPOD_POD_ID", "w")
            monkeypatch.setenv("RUNPOD_WEBHOOK_POST_STREAM", f"{origin}/s/$RUNPOD_POD_ID/$ID?a=1")
            monkeypatch.setenv("RUNPOD_WEBHOOK_POST_OUTPUT", f"{origin}/o/$RUNPOD_POD_ID/$ID?a=1")
            async with sdk.Sdk() as ours:

                async def handler(job: Any) -> Any:
                    yield "a"

                config = {"handler": handler, "return_aggregate_stream": True}
                ours._jobs.rp_debugger.clear_debugger_output = lambda: None
                await ours.posts.chunk("j", json.dumps({"output": "a"}).encode())
                await ours.posts.result("j", json.dumps({"output": ["a"]}).encode())
                await ours._jobs.handle_job(ours._session, config, {"id": "j"})

    asyncio.run(post_both_ways())
    assert seen[:2] == seen[2:]
    assert [post[0] for post in seen[:2]] == [
        "/s/w/j?a=1&isStream=false",
        "/o/w/j?a=1&isStream=true",
    ]


def test_the_sdks_own_loop_delivers_through_our_senders() -> None:
    with Endpoint(command=[*COMMAND, "--stock"]) as endpoint:
        faults = endpoint.local.worker_api.chunk_faults

        def run(*planned: ChunkFault | None) -> tuple[list[Any], dict[str, Any]]:
            faults.extend(planned)
            job_id = endpoint.run({"outputs": ["a", "b", "c"]})
            return list(endpoint.stream(job_id)), endpoint.status(job_id)

        streamed, status = run(None, ChunkFault(False, 400), *[ChunkFault(False, 503)] * 3)
        assert streamed == status["output"] == ["a", "b", "c"]
        (*text, event), status = run(None, ChunkFault(True, 502))
        assert (text, event["failure"]["code"]) == (["a", "b"], "delivery_failed")
        assert status["output"] == ["a", "b", "c"]
        streamed, status = run(None, *[ChunkFault(False, 400)] * 6)
        assert (streamed, error_of(status)["code"]) == (["a"], "result_refused")
        kill_worker(endpoint)


def test_fitness_checks_pass_when_switched_off() -> None:
    assert (
        python("from vllm_worker import runpod_queue; runpod_queue.run_fitness_checks()").returncode
        == 0
    )


def test_the_sdks_own_checks_load_into_the_registry_that_is_run() -> None:
    # The SDK skips its checks in silence if they fail to import. They stay switched off here,
    # because one of them dials a public address.
    with sdk._private_sdk():
        register = sdk._module("rp_fitness").register_fitness_check
        assert sdk._module("rp_system_fitness").register_fitness_check is register
        assert sdk._module("rp_gpu_fitness").register_fitness_check is register
        assert sdk._module("rp_gpu_fitness").get_binary_path("gpu_test").is_file()


def test_a_check_that_the_owner_registered_is_run() -> None:
    result = python("""
import runpod
from vllm_worker import runpod_queue
runpod.serverless.register_fitness_check(lambda: 1 / 0)
runpod_queue.run_fitness_checks()
""")
    assert (result.returncode, "ZeroDivisionError" in result.stdout) == (1, True)


@pytest.mark.parametrize("arguments", [[], ["--stock"]])
def test_either_loop_delivers_and_logs_no_output(arguments: list[str]) -> None:
    with Endpoint(command=[*COMMAND, *arguments], MAX_CONCURRENCY="1") as endpoint:
        job_id = endpoint.run({"outputs": ["private", "words"]})
        assert list(endpoint.stream(job_id)) == ["private", "words"]
        assert endpoint.status(job_id)["output"] == ["private", "words"]
        assert "private" not in endpoint.log
        kill_worker(endpoint)
