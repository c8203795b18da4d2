"""Carries vLLM's compile and profiling caches from one worker to the next.

They are thousands of small files, which a volume serves slowly and shares badly. So vLLM works on
local disk, and the volume holds one archive per configuration, replaced only by a rename.
"""

import contextlib
import gzip
import hashlib
import json
import logging
import os
import shutil
import tarfile
import tempfile
import time
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

FORMAT = "v1"
MAX_ARCHIVE_BYTES = 2 * 2**30
MAX_VOLUME_BYTES = 8 * 2**30
_ABANDONED_SECONDS = 3600
_FOLDERS = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "CUDA_CACHE_PATH": "cuda",
    "HUMMING_CACHE_DIR": "humming",
    "TILELANG_CACHE_DIR": "tilelang",
    "QUACK_CACHE_DIR": "quack",
    "CUTE_DSL_CACHE_DIR": "cute",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash-attention",
    "MINFER_FMHA_CACHE_DIR": "minfer",
    "MINIMAX_KERNELS_CUTE_AOT_CACHE": "minimax",
    "TVM_FFI_CACHE_DIR": "tvm-ffi",
    "TORCH_EXTENSIONS_DIR": "torch-extensions",
    "PYTORCH_KERNEL_CACHE_PATH": "torch-kernels",
}
# Work files, which would otherwise go to the home folder or into the archive.
_SCRATCH = {"HUMMING_TMP_DIR": "humming", "TILELANG_TMP_DIR": "tilelang"}
_FILLED = ".filled"
_STAY_HERE = (".lock", ".log", _FILLED)
_OURS = (".gz", ".bad", ".partial")
_UNREADABLE = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile)


def cache_key(factors: object) -> str:
    text = json.dumps(factors, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return True
    except OSError:
        return False


@dataclass(frozen=True)
class StartupCache:
    local_root: Path
    volume: Path | None
    key: str

    @property
    def folder(self) -> Path:
        return self.local_root / "startup" / FORMAT / self.key

    def archive(self, model_identity: str) -> Path | None:
        if self.volume is None or not self.volume.is_dir():
            return None
        name = f"{self.key}-{cache_key(model_identity)}.tar.gz"
        return self.volume / "vllm-worker" / "startup" / FORMAT / name

    def is_on_volume(self) -> bool:
        """Whether there is an archive for this key, of whichever version of the model."""
        archive = self.archive("")
        with contextlib.suppress(OSError):
            return bool(archive and any(archive.parent.glob(f"{self.key}-*.tar.gz")))
        return False

    def environment(self, current: Mapping[str, str]) -> dict[str, str]:
        """Points every cache here, but for those that the owner put somewhere writable."""
        variables = {}
        folders = {name: self.folder / subfolder for name, subfolder in _FOLDERS.items()}
        folders |= {name: self.local_root / "scratch" / sub for name, sub in _SCRATCH.items()}
        for name, folder in folders.items():
            if chosen := current.get(name):
                if _can_write(Path(chosen)):
                    continue
                logger.warning("%s=%s cannot be written, so local disk is used", name, chosen)
            variables[name] = str(folder)
        return variables

    def recall(self, subject: object) -> dict[str, Any]:
        """The note that an earlier worker left on this subject, if any."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self._note(subject).read_bytes()))
        return {}

    def remember(self, subject: object, note: Mapping[str, Any]) -> None:
        with contextlib.suppress(OSError):  # it only saves time
            self._note(subject).parent.mkdir(parents=True, exist_ok=True)
            self._note(subject).write_text(json.dumps(note))

    def _note(self, subject: object) -> Path:
        return self.folder / "notes-v1" / f"{cache_key(subject)}.json"

    def seed(self, baked: Path) -> None:
        if baked.is_dir():
            shutil.copytree(baked, self.folder / _FOLDERS["VLLM_CACHE_ROOT"], dirs_exist_ok=True)

    def restore(self, model_identity: str) -> str:
        """Returns "hit", "local" (this disk has it already), "miss" or "damaged"."""
        # Not "any file is there": vLLM's import, which runs meanwhile, writes some too.
        if self._mark(model_identity).exists():
            return "local"
        archive = self.archive(model_identity)
        if archive is None:
            return "miss"
        try:
            self._unpack(archive)
        except FileNotFoundError:
            return "miss"
        except _UNREADABLE as error:
            logger.warning("start-up cache %s is damaged (%s)", archive, error)
            self._set_archive_aside(model_identity)
            return "damaged"
        except OSError as error:
            logger.warning("start-up cache %s could not be restored: %s", archive, error)
            return "miss"
        self._mark_filled(model_identity)
        with contextlib.suppress(OSError):
            archive.touch()  # the least recently used archive is the first to go
        return "hit"

    def _mark(self, model_identity: str) -> Path:
        return self.folder / f"{cache_key(model_identity)}{_FILLED}"

    def _mark_filled(self, model_identity: str) -> None:
        with contextlib.suppress(OSError):
            self._mark(model_identity).touch()

    def _unpack(self, archive: Path) -> None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as private:
            with gzip.open(archive) as stream:
                with tarfile.open(fileobj=stream, mode="r|") as tar:
                    tar.extractall(private, filter="data")
                stream.read()  # gzip verifies its checksum only at the very end
            for file in [path for path in Path(private).rglob("*") if path.is_file()]:
                target = self.folder / file.relative_to(private)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)

    def set_aside(self, model_identity: str) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._set_archive_aside(model_identity)

    def _set_archive_aside(self, model_identity: str) -> None:
        if archive := self.archive(model_identity):
            with contextlib.suppress(OSError):
                archive.replace(archive.with_suffix(".bad"))

    def listing(self) -> frozenset[str]:
        return frozenset(str(file.relative_to(self.folder)) for file in self._files())

    def _files(self) -> list[Path]:
        return sorted(
            path
            for path in self.folder.rglob("*")
            if path.is_file() and not path.is_symlink() and path.suffix not in _STAY_HERE
        )

    def publish(self, model_identity: str, restored: frozenset[str]) -> bool:
        """Writes the archive if the volume has none, or this start added to what it restored."""
        self._mark_filled(model_identity)
        archive = self.archive(model_identity)
        if archive is None or not (listing := self.listing()):
            return False
        partial = archive.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            if archive.exists() and listing <= restored:
                return False
            files = self._files()
            if (size := sum(file.stat().st_size for file in files)) > MAX_ARCHIVE_BYTES:
                logger.warning("start-up cache not published: %d bytes is over the limit", size)
                return False
            archive.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as target:
                with tarfile.open(fileobj=target, mode="w:gz", compresslevel=1) as tar:
                    for file in files:
                        tar.add(file, str(file.relative_to(self.folder)))
                target.flush()
                os.fsync(target.fileno())
            partial.replace(archive)
            _prune(archive.parent)
        except OSError as error:
            logger.info("start-up cache not published: %s", error)
            with contextlib.suppress(OSError):
                partial.unlink()
            return False
        logger.info("start-up cache published to %s", archive)
        return True


def _prune(folder: Path) -> None:
    total = 0
    with contextlib.suppress(FileNotFoundError):  # another worker is pruning
        stats = {path: path.stat() for path in folder.iterdir() if path.suffix in _OURS}
        for path, stat in sorted(stats.items(), key=lambda item: -item[1].st_mtime):
            total += stat.st_size
            abandoned = (
                path.suffix == ".partial" and time.time() - stat.st_mtime > _ABANDONED_SECONDS
            )
            if abandoned or total > MAX_VOLUME_BYTES:
                path.unlink()
