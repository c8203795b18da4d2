"""Opens the Hub or a bucket as a source. Its client library is imported only at that point."""

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.download.source import Access, Source
from vllm_worker.store.reference import HubRepo, Remote


def open_source(remote: Remote, access: Access) -> Source:
    if not isinstance(remote, HubRepo):
        from vllm_worker.store.download.bucket import BucketSource

        return BucketSource(remote, access)
    if access.offline:
        raise WorkerError(
            Code.MODEL_NOT_CACHED,
            f"{remote} at revision {remote.revision} is in no cache, and offline mode is on.",
            "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or run `vllm-worker fetch` first.",
            Blame.DEPLOYMENT,
        )
    from vllm_worker.store.download.hub import HubSource

    return HubSource(remote, access)
