"""Carries vLLM's compile and profiling caches from one worker to the next.

They are thousands of small files, which a volume serves slowly and shares badly. So vLLM works on
local disk, and each store holds one archive per configuration, replaced only as a whole.
"""

import contextlib
import hashlib
import io
import json
import logging
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from vllm_worker.startup.compile_cache.archive import DamagedArchive, pack, unpack
from vllm_worker.startup.compile_cache.archive_stores import ArchiveStore, FolderStore, can_write
from vllm_worker.system.disk import read_text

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
_NOTES = "notes-v1"


def cache_key(factors: object) -> str:
    text = json.dumps(factors, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@dataclass(frozen=True)
class StartupCache:
    local_root: Path
    volume: Path | None
    key: str
    named_store: ArchiveStore | None = None
    has_other_nodes: bool = False

    @property
    def folder(self) -> Path:
        return self.local_root / "startup" / FORMAT / self.key

    def archive(self, model_identity: str) -> Path | None:
        if self.volume is None or not self.volume.is_dir():
            return None
        return self.volume / "vllm-worker" / "startup" / FORMAT / self._name(model_identity)

    def _name(self, model_identity: str) -> str:
        return f"{self.key}-{cache_key(model_identity)}.tar.gz"

    def _stores(self) -> list[ArchiveStore]:
        archive = self.archive("")
        on_volume = FolderStore(archive.parent) if archive else None
        return [store for store in (self.named_store, on_volume) if store]

    def is_on_volume(self) -> bool:
        """Whether there is an archive for this key, of whichever version of the model."""
        archive = self.archive("")
        with contextlib.suppress(OSError):
            return bool(archive and any(archive.parent.glob(f"{self.key}-*.tar.gz")))
        return False

    def outlasts_this_worker(self, model_identity: str) -> bool:
        """Whether a store can take the archive, or has it already."""
        for store in self._stores():
            with contextlib.suppress(OSError):
                if store.can_store() or store.has(self._name(model_identity)):
                    return True
        return False

    def environment(self, current: Mapping[str, str]) -> dict[str, str]:
        """Variables that put each library's files in our folder, unless the owner chose one."""
        variables = {}
        folders = {name: self.folder / subfolder for name, subfolder in _FOLDERS.items()}
        folders |= {name: self.local_root / "scratch" / sub for name, sub in _SCRATCH.items()}
        for name, folder in folders.items():
            chosen = current.get(name)
            if chosen:
                if can_write(Path(chosen)):
                    continue
                logger.warning("%s=%s cannot be written, so local disk is used", name, chosen)
            variables[name] = str(folder)
        return variables

    def recall(self, subject: object) -> dict[str, object]:
        """The note that an earlier worker left on this subject, if any."""
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            return dict(json.loads(self._note(subject).read_bytes()))
        return {}

    def remember(self, subject: object, note: Mapping[str, object]) -> None:
        with contextlib.suppress(OSError):  # it only saves time
            self._note(subject).parent.mkdir(parents=True, exist_ok=True)
            self._note(subject).write_text(json.dumps(note))

    def _note(self, subject: object) -> Path:
        return self.folder / _NOTES / f"{cache_key(subject)}.json"

    def seed(self, baked: Mapping[str, Path]) -> None:
        """Copies in what was computed when the image was built, by each cache's variable."""
        for variable, folder in baked.items():
            if folder.is_dir():
                shutil.copytree(folder, self.folder / _FOLDERS[variable], dirs_exist_ok=True)

    def restore(self, model_identity: str) -> str:
        """Returns "hit", "local" (this disk has it already), "miss", "damaged" or "skipped"."""
        if self._is_doubted(model_identity):
            return "skipped"
        # Only the mark counts. vLLM's import, which runs meanwhile, writes other files here too.
        if self._mark(model_identity).exists():
            return "local"
        state, name = "miss", self._name(model_identity)
        for store in self._stores():
            try:
                with store.open(name) as archive:
                    self._unpack(archive)
            except FileNotFoundError:
                continue
            except DamagedArchive as error:
                logger.warning("start-up cache %s in %s is damaged (%s)", name, store, error)
                with contextlib.suppress(OSError):
                    store.set_aside(name)
                state = "damaged"
            except OSError as error:
                logger.warning("start-up cache in %s could not be restored: %s", store, error)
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
            unpack(archive, Path(private), MAX_ARCHIVE_BYTES)
            for file in [path for path in Path(private).rglob("*") if path.is_file()]:
                target = self.folder / file.relative_to(private)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)

    def doubt(self, model_identity: str) -> None:
        """Has this worker start without the archive. Other workers go on using it."""
        shutil.rmtree(self.folder, ignore_errors=True)
        for store in self._stores_of_doubt():
            with contextlib.suppress(OSError):
                store.store(self._doubt_name(model_identity), io.BytesIO())

    def settle_doubt(self, model_identity: str, *, is_bad: bool) -> None:
        """Ends what `doubt` began. A bad archive is set aside for all workers."""
        for store in self._stores() if is_bad else ():
            with contextlib.suppress(OSError):
                store.set_aside(self._name(model_identity))
        for store in self._stores_of_doubt():
            with contextlib.suppress(OSError):
                store.remove(self._doubt_name(model_identity))

    def _is_doubted(self, model_identity: str) -> bool:
        for store in self._stores_of_doubt():
            with contextlib.suppress(OSError):
                if store.has(self._doubt_name(model_identity)):
                    return True
        return False

    def _stores_of_doubt(self) -> list[ArchiveStore]:
        # Nodes can only start again as new containers, which may have new disks.
        return [FolderStore(self.folder.parent), *(self._stores() if self.has_other_nodes else ())]

    def _doubt_name(self, model_identity: str) -> str:
        return f"{self._name(model_identity)}.doubted"

    def listing(self) -> frozenset[str]:
        """Notes count by their content too, so that a corrected one is published."""
        return frozenset(
            str(file.relative_to(self.folder))
            + (f" {read_text(file)}" if file.parent.name == _NOTES else "")
            for file in self._files()
        )

    def _files(self) -> list[Path]:
        return sorted(
            path
            for path in self.folder.rglob("*")
            if path.is_file() and not path.is_symlink() and path.suffix not in _STAY_HERE
        )

    def publish(self, model_identity: str, restored: frozenset[str]) -> bool:
        """Writes the archive to each store that has none, or to all if this start added to it."""
        self._mark_filled(model_identity)
        name, listing, published = self._name(model_identity), self.listing(), False
        for store in self._stores() if listing else ():
            try:
                if listing <= restored and store.has(name):
                    continue
                with tempfile.TemporaryFile(dir=self.folder.parent) as archive:
                    pack(self.folder, self._files(), archive, MAX_ARCHIVE_BYTES)
                    store.store(name, archive)
            except OSError as error:
                logger.warning("start-up cache not published to %s: %s", store, error)
            else:
                logger.info("start-up cache published to %s/%s", store, name)
                published = True
        return published
