"""Lists the caches that are searched for a model, and those that downloads are written to."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_worker.system.disk import looks_writable

BAKED_ROOT = Path("/opt/vllm-worker/models")
PLATFORM_STORE = Path("/runpod/model-store/huggingface")
_FALLBACK = "local disk"
_OTHER_CACHES = (
    "HF_HOME",
    "HF_ASSETS_CACHE",
    "XDG_CACHE_HOME",
    "TORCH_HOME",
    "VLLM_CACHE_ROOT",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
)


@dataclass(frozen=True)
class Cache:
    """A folder in the Hub's cache layout."""

    label: str
    root: Path


@dataclass(frozen=True)
class Places:
    caches: tuple[Cache, ...]  # in the order they are searched
    targets: tuple[Cache, ...]  # in the order they are written to
    local_dir: Path
    base_path: Path
    platform_store: Path | None = PLATFORM_STORE
    on_platform: bool = False

    def can_write(self, path: Path) -> bool:
        # If no volume is attached, creating its mount point would write to the container's disk.
        unmounted = path.is_relative_to(self.base_path) and not os.path.isdir(self.base_path)
        return not unmounted and looks_writable(path)

    def writable_targets(self) -> list[Cache]:
        return [cache for cache in self.targets if self.can_write(cache.root)]

    def has_only_the_fallback(self) -> bool:
        """Whether downloads can go only to local disk, and not to a volume or another cache."""
        return all(cache.label == _FALLBACK for cache in self.writable_targets())

    def for_filling(self) -> "Places":
        """Returns the places for `vllm-worker fetch`, which uses only the first writable cache.

        Workers will not see this machine's other disks, so files there must not count as fetched.
        """
        first = self.writable_targets()[:1]
        if not first or first[0].root.is_relative_to(self.local_dir):
            return self
        only = tuple(first)
        return replace(self, caches=only, targets=only, platform_store=None)


def _path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.path.expandvars(text))))


def _configured_cache(environ: Mapping[str, str]) -> str:
    home = environ.get("HF_HOME")
    named = environ.get("HF_HUB_CACHE") or environ.get("HUGGINGFACE_HUB_CACHE")
    return named or (f"{home}/hub" if home else environ.get("TRANSFORMERS_CACHE", ""))


def _default_home(environ: Mapping[str, str]) -> Path:
    return _path(environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"


def _distinct(*caches: Cache | None) -> tuple[Cache, ...]:
    by_root: dict[Path, Cache] = {}
    for cache in filter(None, caches):
        by_root.setdefault(cache.root, cache)
    return tuple(by_root.values())


def find_places(
    environ: Mapping[str, str],
    *,
    base_path: Path,
    local_dir: Path,
    read_only_local_dir: Path | None = None,
    download_dir: str | None = None,
    on_platform: bool = False,
    bake: bool = False,
) -> Places:
    base_path, local_dir = _path(str(base_path)), _path(str(local_dir))
    baked = Cache("image", _path(environ.get("BAKED_MODEL_DIR") or str(BAKED_ROOT)))
    if bake:
        # Only this cache ends up in the image, so no other is searched.
        return Places((baked,), (baked,), local_dir, base_path, platform_store=None)
    local = Cache(_FALLBACK, local_dir / "hub")
    sealed = Cache(_FALLBACK, read_only_local_dir / "hub") if read_only_local_dir else None
    volume = Cache("volume", base_path / "huggingface-cache" / "hub")
    chosen = Cache("DOWNLOAD_DIR", _path(download_dir)) if download_dir else None
    configured = None
    named = _configured_cache(environ)
    if named:
        root = _path(named)
        configured = Cache("volume" if root.is_relative_to(base_path) else "HF cache", root)
    # worker-vllm's images set HF_HOME to the hub folder, so some tools wrote one level deeper.
    nested = Cache("volume", volume.root / "hub")
    default = Cache("HF cache", _default_home(environ) / "hub")
    return Places(
        caches=_distinct(baked, local, sealed, chosen, configured, volume, nested, default),
        targets=_distinct(chosen, configured, volume, local),
        local_dir=local_dir,
        base_path=base_path,
        on_platform=on_platform,
    )


def writable_environment(places: Places, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that redirect the libraries' caches away from read-only disks."""
    home = _path(environ.get("HF_HOME") or str(_default_home(environ)))
    hub = next((c.root for c in places.writable_targets()), places.local_dir / "hub")
    changes = {
        "HF_HUB_CACHE": str(hub),
        "HUGGINGFACE_HUB_CACHE": str(hub),
        "HF_TOKEN_PATH": environ.get("HF_TOKEN_PATH") or str(home / "token"),
    }
    current = {**environ, "HF_HOME": str(home)}
    # These two caches are not safe for several writers, so they are kept out of a shared HF_HOME.
    always_set = ("HF_MODULES_CACHE", "HF_XET_CACHE")
    for name in (*always_set, *_OTHER_CACHES):
        value = current.get(name)
        must_move = not places.can_write(_path(value)) if value else name in always_set
        if must_move:
            changes[name] = str(places.local_dir / name.lower().replace("_", "-"))
    return changes
