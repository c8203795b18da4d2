"""Keeps the latest responses for `previous_response_id`. vLLM's own store never forgets."""

import secrets
from collections import OrderedDict
from collections.abc import Iterator, MutableMapping
from http import HTTPStatus
from typing import Any

MAX_KEPT_BYTES = 64 * 2**20
_OVERHEAD_BYTES = 4096  # of one response's Python objects

_NOT_FOUND = (
    "This worker has no response with that id. Each worker keeps only its own latest responses, "
    "in memory, so another worker may have made it, or it was sent with store=false, or it has "
    "been dropped. Send the whole conversation as the input."
)
_NOT_KEPT = "This endpoint keeps no responses: VLLM_ENABLE_RESPONSES_API_STORE is off."


class KeptResponses:
    """A response and the conversation before it go together, or a follow-up would lose that."""

    def __init__(self, max_bytes: int = MAX_KEPT_BYTES) -> None:
        self.entries: OrderedDict[str, dict[str, Any]] = OrderedDict()
        self._sizes: dict[str, int] = {}
        self._room = max_bytes
        self.responses, self.messages = _Part(self, "response"), _Part(self, "messages")

    def put(self, key: str, part: str, value: Any) -> None:
        if part == "response" and key not in self.entries:
            return  # its conversation was dropped while it ran
        self.entries.setdefault(key, {})[part] = value
        self.entries.move_to_end(key)
        size = _OVERHEAD_BYTES + 2 * len(str(value))
        self._sizes[key] = self._sizes.get(key, 0) + size
        self._room -= size
        while self._room < 0:
            self.drop(next(iter(self.entries)))

    def drop(self, key: str) -> None:
        del self.entries[key]
        self._room += self._sizes.pop(key)


class _Part(MutableMapping[str, Any]):
    def __init__(self, kept: KeptResponses, part: str) -> None:
        self._kept, self._part = kept, part

    def __getitem__(self, key: str) -> Any:
        value = self._kept.entries[key][self._part]
        self._kept.entries.move_to_end(key)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        self._kept.put(key, self._part, value)

    def __delitem__(self, key: str) -> None:
        self._kept.drop(key)

    def __iter__(self) -> Iterator[str]:
        return iter([key for key, entry in self._kept.entries.items() if self._part in entry])

    def __len__(self) -> int:
        return sum(1 for _ in self)


def keep_responses(handler: Any, *, owner_decided: bool) -> None:
    if not owner_decided:
        kept = KeptResponses()
        handler.enable_store = True
        handler.response_store, handler.msg_store = kept.responses, kept.messages

    def not_found(response_id: str) -> Any:
        message = _NOT_FOUND if handler.enable_store else _NOT_KEPT
        return handler.create_error_response(
            message, "invalid_request_error", HTTPStatus.NOT_FOUND, "response_id"
        )

    class UnderOurIds(type(handler)):  # type: ignore[misc]
        async def create_responses(self, request: Any, *args: Any, **options: Any) -> Any:
            # Whoever has the id can read the conversation, so no caller may choose or guess it.
            request.request_id = f"resp_{secrets.token_hex(24)}"
            return await super().create_responses(request, *args, **options)

    # A class, since requests with tools go to a copy of the handler, which must serve them itself.
    handler.__class__, handler._make_not_found_error = UnderOurIds, not_found
