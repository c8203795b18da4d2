"""POSTs to the platform, one try each, and what a failed one tells of whether it arrived."""

import asyncio
import contextlib
from typing import Any

from vllm_worker.system import timers

_CONNECT_SECONDS = 10.0
_HEADERS = {"charset": "utf-8", "Content-Type": "application/x-www-form-urlencoded"}
# "Not now". Those above 520 are Cloudflare's, for a server that it could not reach. Any other
# 5xx, such as a gateway's 502 or 504, may stand in for the reply to a post that was taken.
_TURNED_AWAY = frozenset({408, 425, 429, 503, 521, 523, 525, 526, 530})


class Posts:
    """The SDK's own senders will not do: they repeat a post unasked, and swallow its failure."""

    def __init__(self, http: Any, client: Any) -> None:
        """Takes the SDK's modules `rp_http` and `http_client`."""
        self._stream_url, self._done_url = http.JOB_STREAM_URL, http.JOB_DONE_URL
        self._new_session = client.AsyncClientSession
        self._timeout = client.ClientTimeout(total=None, connect=_CONNECT_SECONDS)
        self._pauses = timers.PauseCounter()
        self._failures = 0
        # A session for each connection, with the era in which it was opened.
        self._idle: list[tuple[Any, int]] = []

    async def close(self) -> None:
        self._pauses.close()
        await asyncio.gather(*(session.close() for session, _ in self._idle))

    async def chunk(self, job_id: str, body: bytes) -> None:
        await self._post(self._stream_url, job_id, "false", body)

    async def result(self, job_id: str, body: bytes) -> None:
        await self._post(self._done_url, job_id, "true", body)

    async def return_value(self, job_id: str, body: bytes) -> None:
        """The result of a job that was no stream."""
        await self._post(self._done_url, job_id, "false", body)

    async def _post(self, template: str, job_id: str, is_stream: str, body: bytes) -> None:
        url = f"{template.replace('$ID', job_id)}&isStream={is_stream}"
        headers = _HEADERS | {"X-Request-ID": job_id}
        session, era = await self._take_session()
        try:
            async with session.post(
                url, data=body, headers=headers, timeout=self._timeout, raise_for_status=True
            ) as reply:
                # The status has said that it arrived. The rest only frees the connection.
                with contextlib.suppress(Exception):
                    async with asyncio.timeout(1):
                        await reply.read()
        except Exception as error:
            self._failures += not status_of(error)
            raise
        finally:
            self._idle.append((session, era))

    async def _take_session(self) -> tuple[Any, int]:
        """Never one from before a pause or a broken connection, which may be dead unnoticed.

        A post on a dead connection fails just as one whose reply was lost.
        """
        while True:
            era = self._pauses.count() + self._failures
            if not self._idle:
                return self._new_session(), era
            session, opened_in = self._idle.pop()
            if opened_in == era:
                return session, era
            await session.close()


def status_of(error: Exception) -> int:
    """The HTTP status of a failed request, or 0 if it got none."""
    return getattr(error, "status", 0) or 0


def was_refused(error: Exception) -> bool:
    return 400 <= status_of(error) < 500 and status_of(error) not in _TURNED_AWAY


def may_have_arrived(error: Exception) -> bool:
    import aiohttp

    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return False
    return not (was_refused(error) or status_of(error) in _TURNED_AWAY)


def describe_failure(error: Exception) -> str:
    """Not the error's own text: that holds the URL, whose query can carry a key."""
    return f"HTTP {status}" if (status := status_of(error)) else type(error).__name__
