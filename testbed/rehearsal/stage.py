"""Real workers on an official vLLM wheel and a null GPU."""

import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from testbed.harness import ROOT, Endpoint, worker_environment
from testbed.rehearsal.families import write_family
from testbed.rehearsal.installation import install
from testbed.rehearsal.null_gpu.build import build_driver

JOB = {"prompt": "Hello", "sampling_params": {"max_tokens": 4, "ignore_eos": True}}
START_SECONDS = 1200


@dataclass(frozen=True)
class Gpus:
    capability: int
    gib: float
    count: int = 1

    def times(self, count: int) -> "Gpus":
        return replace(self, count=count)


AMPERE = Gpus(86, 48)
ADA = Gpus(89, 24)
HOPPER = Gpus(90, 80)
BLACKWELL = Gpus(100, 180)
BLACKWELL_RTX = Gpus(120, 96)


class Stage:
    """One release of vLLM, and the folder that holds a test's models and disks."""

    def __init__(self, version: str, folder: Path) -> None:
        self.installation = install(version)
        self.folder = folder
        self.volume = folder / "volume"
        self.volume.mkdir(exist_ok=True)
        self.cuda_calls = folder / "cuda-calls.log"
        self._home = folder / "home"
        self._driver = build_driver(self.installation.packages, self.installation.folder)

    def model(self, family: str, **changes: object) -> str:
        return str(write_family(family, self.folder / "models" / family, **changes))

    def clear_local_disk(self) -> None:
        shutil.rmtree(self._home, ignore_errors=True)

    def files_at_home(self) -> list[Path]:
        return [path for path in self._home.rglob("*") if path.is_file()]

    def variables(self, gpus: Gpus = ADA, **chosen: str | None) -> dict[str, str | None]:
        self._home.mkdir(exist_ok=True)
        return {
            "PATH": f"{self.installation.python.parent}:{os.environ['PATH']}",
            "HOME": str(self._home),
            "XDG_CACHE_HOME": None,
            "BASE_PATH": str(self.volume),
            "LOAD_FORMAT": "dummy",
            "DTYPE": None,
            "MAX_MODEL_LEN": None,
            "LD_PRELOAD": str(self._driver),
            "LD_LIBRARY_PATH": str(self._driver.parent),
            "VLLM_NCCL_SO_PATH": str(self._driver),
            "NULL_GPU_CAPABILITY": str(gpus.capability),
            "NULL_GPU_MIB": str(int(gpus.gib * 1024)),
            "NULL_GPU_COUNT": str(gpus.count),
            "NULL_GPU_LOG": str(self.cuda_calls),
            # Most of a cold start is Triton's, and its kernels are the same from model to model.
            "TRITON_CACHE_DIR": str(self.installation.folder / "triton"),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            # These kernels are built with nvcc or fetched, where the image has them ready.
            "VLLM_USE_FLASHINFER_SAMPLER": "0",
            "FLASHINFER_NO_DOWNLOAD": "1",
            "VLLM_USE_DEEP_GEMM": "0",
            **chosen,
        }

    def endpoint(self, gpus: Gpus = ADA, script: Path = ROOT / "handler.py", **chosen) -> Endpoint:
        command = [str(self.installation.python), str(script)]
        return Endpoint(command=command, **self.variables(gpus, **chosen))

    def run(
        self, *arguments: object, gpus: Gpus = ADA, prefix=(), **chosen
    ) -> subprocess.CompletedProcess:
        return subprocess.run(
            [str(word) for word in (*prefix, self.installation.python, *arguments)],
            env=worker_environment(**self.variables(gpus, **chosen)),
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=START_SECONDS,
        )


def assert_serves(endpoint: Endpoint) -> None:
    reply = endpoint.wait_ready(START_SECONDS).runsync(JOB, timeout=300)
    assert reply["status"] == "COMPLETED", reply
    assert reply["output"][0]["usage"]["output"] == JOB["sampling_params"]["max_tokens"]
