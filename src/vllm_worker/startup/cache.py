"""Carries vLLM's compile and profiling caches from one worker to the next.

They are thousands of small files, which a volume serves slowly and shares badly. So vLLM works on
local disk, and each home holds one archive per configuration, replaced only as a whole.
"""

import contextlib
import gzip
import hashlib
import json
import logging
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from vllm_worker.startup.cache_homes import FolderHome, Home

logger = logging.getLogger(__name__)

FORMAT = "v1"
MAX_ARCHIVE_BYTES = 2 * 2**30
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
    named_home: Home | None = None

    @property
    def folder(self) -> Path:
        return self.local_root / "startup" / FORMAT / self.key

    def archive(self, model_identity: str) -> Path | None:
        if self.volume is None or not self.volume.is_dir():
            return None
        return self.volume / "vllm-worker" / "startup" / FORMAT / self._name(model_identity)

    def _name(self, model_identity: str) -> str:
        return f"{self.key}-{cache_key(model_identity)}.tar.gz"

    def _homes(self) -> list[Home]:
        on_volume = FolderHome(archive.parent) if (archive := self.archive("")) else None
        return [home for home in (self.named_home, on_volume) if home]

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
        state, name = "miss", self._name(model_identity)
        for home in self._homes():
            try:
                with home.open(name) as archive:
                    self._unpack(archive)
            except FileNotFoundError:
                continue
            except _UNREADABLE as error:
                logger.warning("start-up cache %s in %s is damaged (%s)", name, home, error)
                with contextlib.suppress(OSError):
                    home.set_aside(name)
                state = "damaged"
            except OSError as error:
                logger.warning("start-up cache in %s could not be restored: %s", home, error)
            else:
                self._mark_filled(model_identity)
                return "hit"
        return state

    def _mark(self, model_identity: str) -> Path:
        return self.folder / f"{cache_key(model_identity)}{_FILLED}"

    def _mark_filled(self, model_identity: str) -> None:
        with contextlib.suppress(OSError):
            self._mark(model_identity).touch()

    def _unpack(self, archive: IO[bytes]) -> None:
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
        for home in self._homes():
            with contextlib.suppress(OSError):
                home.set_aside(self._name(model_identity))

    def listing(self) -> frozenset[str]:
        return frozenset(str(file.relative_to(self.folder)) for file in self._files())

    def _files(self) -> list[Path]:
        return sorted(
            path
            for path in self.folder.rglob("*")
            if path.is_file() and not path.is_symlink() and path.suffix not in _STAY_HERE
        )

    def publish(self, model_identity: str, restored: frozenset[str]) -> bool:
        """Writes the archive to each home that has none, or to all if this start added to it."""
        self._mark_filled(model_identity)
        name, listing, published = self._name(model_identity), self.listing(), False
        for home in self._homes() if listing else ():
            try:
                if listing <= restored and home.has(name):
                    continue
                with tempfile.TemporaryFile(dir=self.folder.parent) as archive:
                    self._pack(archive)
                    home.store(name, archive)
            except OSError as error:
                logger.warning("start-up cache not published to %s: %s", home, error)
            else:
                logger.info("start-up cache published to %s/%s", home, name)
                published = True
        return published

    def _pack(self, archive: IO[bytes]) -> None:
        files = self._files()
        if (size := sum(file.stat().st_size for file in files)) > MAX_ARCHIVE_BYTES:
            raise OSError(f"{size} bytes is over the limit")
        with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as tar:
            for file in files:
                tar.add(file, str(file.relative_to(self.folder)))
        archive.seek(0)
