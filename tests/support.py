import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import psutil
import pytest

from testbed.harness import HANDLER, ROOT, START_TIMEOUT, wait_for, worker_environment

COMMAND = (sys.executable, "-m", "vllm_worker")
GREEDY = {"prompt": "The capital of France is", "sampling_params": {"temperature": 0}}
MADE_UP_TOKEN = "hf_madeUpForThisTest0123456789"
TWO_RANKS = {
    "TENSOR_PARALLEL_SIZE": "2",
    "KV_CACHE_MEMORY_BYTES": str(2**27),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def has_loaded_torch(pid):
    return "libtorch" in Path(f"/proc/{pid}/maps").read_text()


def free_port():
    """A free port whose successor is free too."""
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
            socket.create_server(("127.0.0.1", port + 1)).close()
            return port


class Process:
    """A command in a session of its own, so that all it leaves behind can be found."""

    def __init__(self, command=HANDLER, cwd=ROOT, **variables):
        self._out, self._err = (tempfile.NamedTemporaryFile() for _ in range(2))  # noqa: SIM115
        self.popen = subprocess.Popen(
            command,
            env=worker_environment(**variables),
            cwd=cwd,
            stdout=self._out,
            stderr=self._err,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        for process in self.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.popen.wait()
        if error_type:
            print(self.stdout[-3000:], self.stderr[-6000:])
        self._out.close()
        self._err.close()

    @property
    def stdout(self):
        return Path(self._out.name).read_text(errors="replace")

    @property
    def stderr(self):
        return Path(self._err.name).read_text(errors="replace")

    def wait(self, timeout=START_TIMEOUT):
        return self.popen.wait(timeout)

    def wait_log(self, text):
        wait_for(lambda: text in self.stderr or self.popen.poll() is not None, START_TIMEOUT)
        assert text in self.stderr

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
                if fields[0] != "Z" and int(fields[3]) == self.popen.pid:
                    found.append(process)
        return found


def needs_tool(available: bool, what: str) -> None:
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def with_mounts(*, read_only: Path | None = None, sizes: Mapping[Path, str] = {}) -> list[str]:
    """A command prefix: real mounts, in a namespace that ends with the command."""
    probe = subprocess.run("unshare -rm true", shell=True, capture_output=True)
    needs_tool(probe.returncode == 0, "mount namespaces (unshare)")
    prefix = ["unshare", "-rm"]
    if read_only:
        script = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'
        prefix += ["sh", "-c", script, str(read_only)]
    for folder, size in sizes.items():
        folder.mkdir(exist_ok=True)
        prefix += ["sh", "-c", f'mount -t tmpfs -o size={size} none "$0" && exec "$@"', str(folder)]
    return prefix


def has_awq_kernel():
    return "avx512f" in Path("/proc/cpuinfo").read_text()
