"""Splits server-sent events (SSE) as vLLM writes them: an optional name line and one data line."""

from collections.abc import Iterator

END = b"\n\n"
DONE = b"data: [DONE]"


def data_of(event: bytes) -> bytes:
    """Returns an event's data. That is empty for a comment, such as a keep-alive."""
    if event.startswith(b"data: "):
        return event[len(b"data: ") :]
    return event.partition(b"\ndata: ")[2]


def batches(events: bytes, size: int) -> Iterator[bytes]:
    """Yields groups of whole events of up to `size` bytes. A longer event is yielded alone."""
    start = 0
    while len(events) - start > size:
        last = events.rfind(END, start, start + size)
        stop = (last if last >= 0 else events.index(END, start)) + len(END)
        yield events[start:stop]
        start = stop
    if start < len(events):
        yield events[start:]
