"""The model store: start from whatever is on disk, and fetch only what is missing."""

from vllm_worker.store.cache.places import BAKED_ROOT, Places, find_places, writable_environment
from vllm_worker.store.download.source import Access
from vllm_worker.store.engine_folder import Resolved
from vllm_worker.store.needs import Needs
from vllm_worker.store.reference import Bucket, Folder, HubRepo, Reference, Remote, parse_reference
from vllm_worker.store.store import Store

__all__ = [
    "BAKED_ROOT",
    "Access",
    "Bucket",
    "Folder",
    "HubRepo",
    "Needs",
    "Places",
    "Reference",
    "Remote",
    "Resolved",
    "Store",
    "find_places",
    "parse_reference",
    "writable_environment",
]
