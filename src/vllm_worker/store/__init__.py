"""The model store, which starts from the files on disk and fetches only what is missing.

`Store` in store.py is the place to start reading. The package uses these terms:

- A reference is what a model's name points to: a folder, a Hub repo or a bucket.
- A source is the Hub or a bucket, from which files can be fetched.
- A copy is one folder on disk that holds some or all of a model's files.
- An inventory says which files are on disk, which are missing, and what is wrong with them.
- A view is the folder of links that the engine reads.
- The bulk is the weights and the other large files.
"""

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
