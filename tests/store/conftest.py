import contextlib
import functools
import io
import logging
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from unittest import mock

import pytest

from testbed.harness import worker_environment
from testbed.made_up_models import REPO
from testbed.object_volume import fuse_library
from testbed.sources import S3, Hub, seaweedfs
from tests.support import needs_tool
from vllm_worker.cli import main
from vllm_worker.errors import WorkerError
from vllm_worker.settings import Settings, load_settings
from vllm_worker.startup.models.model_files import Models, resolve_models
from vllm_worker.store.download import retries
from vllm_worker.vllm_facts.facts import Facts, load_facts

_SOURCES = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "AWS_", "TOS_", "DOWNLOADER_")


class Machine:
    """A worker's disks and variables, with nothing of the real machine's caches in sight."""

    def __init__(self, root: Path, hub: Hub, facts: Facts) -> None:
        self.root, self.facts = root, facts
        self.base, self.local, self.baked = root / "volume", root / "local", root / "baked"
        self.volume = self.base / "huggingface-cache" / "hub"
        self.base.mkdir()
        self.variables = {
            "MODEL_NAME": REPO,
            "BASE_PATH": str(self.base),
            "LOCAL_CACHE_DIR": str(self.local),
            "BAKED_MODEL_DIR": str(self.baked),
            "XDG_CACHE_HOME": str(root / "home"),
            "HF_ENDPOINT": hub.url,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def settings(self, **variables: object) -> Settings:
        exported = {name: os.environ[name] for name in os.environ if name.startswith(_SOURCES)}
        chosen = {name: str(value) for name, value in variables.items()}
        return load_settings(self.variables | exported | chosen, self.facts)

    def resolve(
        self, on_download: Callable[[], None] = lambda: None, **variables: object
    ) -> Models:
        with mock.patch.dict(os.environ):  # as the worker does it, in a child
            return resolve_models(self.settings(**variables), self.facts, on_download)

    def refusal(self, **variables: object) -> WorkerError:
        with pytest.raises(WorkerError) as caught:
            self.resolve(**variables)
        return caught.value

    def run(
        self, command: Sequence[object], **variables: object
    ) -> subprocess.CompletedProcess[str]:
        words, environment = list(map(str, command)), self.environment(**variables)
        return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=600)

    def command(self, *arguments: object, **variables: object) -> subprocess.CompletedProcess[str]:
        """Runs a `vllm-worker` command in this process, which saves a second of imports."""
        words, out, err = list(map(str, arguments)), io.StringIO(), io.StringIO()
        with (
            mock.patch.dict(os.environ, self.environment(**variables), clear=True),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            status = main(words)
        return subprocess.CompletedProcess(words, status, out.getvalue(), err.getvalue())

    def environment(self, **variables: object) -> dict[str, str]:
        chosen = {name: str(value) for name, value in variables.items()}
        return worker_environment(**self.variables) | chosen


@pytest.fixture(scope="session")
def installed_facts() -> Facts:
    return load_facts()


@pytest.fixture(scope="session")
def shared_boto3_loader() -> Iterator[None]:
    """Each boto3 session would otherwise parse the description of S3's API again."""
    from botocore.loaders import create_loader

    with mock.patch("botocore.session.create_loader", functools.cache(create_loader)):
        yield


@pytest.fixture
def hub() -> Iterator[Hub]:
    with Hub() as server:
        yield server


@pytest.fixture
def machine(
    tmp_path: Path, hub: Hub, installed_facts: Facts, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Machine]:
    machine = Machine(tmp_path, hub, installed_facts)
    original = dict(os.environ)
    for name in original:
        if name.startswith(_SOURCES):
            del os.environ[name]
    os.environ.update(machine.variables)
    monkeypatch.setattr(retries, "LISTING_DELAYS", (0, 0, 0))
    monkeypatch.setattr(retries, "TRANSFER_DELAYS", (0, 0, 0))
    monkeypatch.setattr(logging.getLogger("vllm_worker"), "handlers", [logging.NullHandler()])
    yield machine
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(original)


@pytest.fixture
def fuse() -> None:
    can_mount = os.geteuid() == 0 and os.path.exists("/dev/fuse") and fuse_library().exists()
    needs_tool(can_mount, "root, /dev/fuse and libfuse3")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[S3]:
    needs_tool(shutil.which("weed") is not None, "SeaweedFS (`weed` on PATH)")
    folder = tmp_path_factory.mktemp("seaweedfs")
    with seaweedfs(folder) as server:
        yield server
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def s3(s3_server: S3, machine: Machine) -> S3:
    machine.variables |= s3_server.environment
    os.environ.update(s3_server.environment)
    return s3_server
