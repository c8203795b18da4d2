"""Sends single POSTs to the platform, and judges whether a failed one may still have arrived."""

import asyncio
import contextlib
from types import ModuleType
from typing import TYPE_CHECKING

from vllm_worker.system import timers

if TYPE_CHECKING:
    from aiohttp import ClientSession

_CONNECT_SECONDS = 10.0
_HEADERS = {"charset": "utf-8", "Content-Type": "application/x-www-form-urlencoded"}
# "Not now". Those above 520 are Cloudflare's, for a server that it could not reach. Any other
# 5xx, such as a gateway's 502 or 504, may stand in for the reply to a post that was taken.
_TURNED_AWAY = frozenset({408, 425, 429, 503, 521, 523, 525, 526, 530})


class Posts:
    """The SDK's own senders will not do: they repeat a post unasked, and swallow its failure."""

    def __init__(self, http: ModuleType, client: ModuleType) -> None:
        """Takes the SDK's modules `rp_http` and `http_client`."""
        self._stream_url, self._done_url = http.JOB_STREAM_URL, http.JOB_DONE_URL
        self._new_session = client.AsyncClientSession
        self._timeout = client.ClientTimeout(total=None, connect=_CONNECT_SECONDS)
        self._pauses = timers.PauseCounter()
        self._failures = 0
        # One session for each connection, with its era: the count of pauses and broken connections
        # at the time when it was opened.
        self._idle: list[tuple[ClientSession, int]] = []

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

    async def _take_session(self) -> tuple["ClientSession", int]:
        """Never reuses a connection from before a pause or a break, as it may be dead.

        A post on a dead connection looks like one whose reply was lost, and could not be repeated.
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
    status = status_of(error)
    return f"HTTP {status}" if status else type(error).__name__
