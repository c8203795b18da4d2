"""Reads a file with Xet, the Hub's own transfer protocol."""

import logging
import queue
import threading
from collections.abc import Callable

from huggingface_hub import get_hf_file_metadata

from vllm_worker.store.download.source import Chunks
from vllm_worker.store.listing import RemoteFile

logger = logging.getLogger(__name__)

SILENCE_SECONDS = 30.0
_CHUNKS_AHEAD = 4


class Xet:
    def __init__(self, headers: dict[str, str]) -> None:
        self._headers = headers
        self._has_failed = False

    def read(self, url: str, file: RemoteFile, start: int) -> Chunks:
        """Yields the file's bytes from `start` on.

        If Xet fails or stalls, the iterator ends early, and later calls yield nothing. The caller
        then fetches the rest over HTTP.
        """
        if self._has_failed:
            return
        news: queue.Queue[bytes | str | None] = queue.Queue(_CHUNKS_AHEAD)
        cancels: list[Callable[[], None]] = []
        over = threading.Event()

        def pump() -> None:
            try:
                for chunk in self._open(url, file, start, cancels):
                    if over.is_set():
                        return
                    news.put(chunk)
                news.put(None)
            except Exception as error:
                news.put(type(error).__name__)  # its text may hold a signed URL

        # hf_xet has no timeout and retries a silent server forever, so it runs in a thread that can
        # be abandoned.
        threading.Thread(target=pump, name="xet", daemon=True).start()
        try:
            while isinstance(item := news.get(timeout=SILENCE_SECONDS), bytes):
                yield item
        except queue.Empty:
            item = f"{SILENCE_SECONDS:g} s of silence"
        finally:
            over.set()
            while not news.empty():
                news.get()
            for cancel in cancels:
                threading.Thread(target=cancel, daemon=True).start()
        if item:
            self._has_failed = True
            logger.warning("Xet ended in %s, so %s and the rest come by HTTP.", item, file.name)

    def _open(
        self, url: str, file: RemoteFile, start: int, cancels: list[Callable[[], None]]
    ) -> Chunks:
        import hf_xet

        found = get_hf_file_metadata(url, headers=self._headers, timeout=SILENCE_SECONDS)
        if found.xet_file_data is None:
            return
        session = hf_xet.XetSession()
        cancels.append(session.sigint_abort)  # the only way to end a blocked read
        group = session.new_download_stream_group(
            token_refresh_url=found.xet_file_data.refresh_route, token_refresh_headers=self._headers
        )
        info = hf_xet.XetFileInfo(found.xet_file_data.file_hash, file.size)
        yield from group.download_stream(info, start=start or None)
