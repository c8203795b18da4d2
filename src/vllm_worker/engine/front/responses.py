"""Keeps the latest responses for `previous_response_id`, under ids that no caller can guess.

vLLM's own store is off by default, and never removes a response when it is on.
"""

import secrets
from collections import OrderedDict
from collections.abc import Iterator, MutableMapping
from http import HTTPStatus
from typing import Protocol

from starlette.datastructures import State

from vllm_worker.engine.patches.replacing import replace

MAX_KEPT_BYTES = 64 * 2**20
_OVERHEAD_BYTES = 4096  # of one response's Python objects

_NOT_FOUND = (
    "This worker has no response with that id. Each worker keeps only its own latest responses, "
    "in memory, so another worker may have made it, or it was sent with store=false, or it has "
    "been dropped. Send the whole conversation as the input."
)
_NOT_KEPT = "This endpoint keeps no responses: VLLM_ENABLE_RESPONSES_API_STORE is off."


class KeptResponses:
    """Drops a response together with its conversation, since a follow-up needs them both."""

    def __init__(self, max_bytes: int = MAX_KEPT_BYTES) -> None:
        self.entries: OrderedDict[str, dict[str, object]] = OrderedDict()
        self._sizes: dict[str, int] = {}
        self._room = max_bytes
        self.responses, self.messages = _Part(self, "response"), _Part(self, "messages")

    def put(self, key: str, part: str, value: object) -> None:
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


class _Part(MutableMapping[str, object]):
    def __init__(self, kept: KeptResponses, part: str) -> None:
        self._kept, self._part = kept, part

    def __getitem__(self, key: str) -> object:
        value = self._kept.entries[key][self._part]
        self._kept.entries.move_to_end(key)
        return value

    def __setitem__(self, key: str, value: object) -> None:
        self._kept.put(key, self._part, value)

    def __delitem__(self, key: str) -> None:
        self._kept.drop(key)

    def __iter__(self) -> Iterator[str]:
        return iter([key for key, entry in self._kept.entries.items() if self._part in entry])

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _ResponsesRequest(Protocol):
    request_id: str


def keep_responses(state: State, *, owner_decided: bool) -> None:
    """`owner_decided` is true if the owner has turned vLLM's own store on or off."""
    # This module is also imported without vLLM.
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

    class Responses(OpenAIServingResponses):  # type: ignore[misc]
        def __init__(self, built: object) -> None:
            # vLLM's constructor takes other arguments in each release, so its work is taken over.
            self.__dict__ |= vars(built)
            if not owner_decided:
                kept = KeptResponses()
                self.enable_store = True
                self.response_store, self.msg_store = kept.responses, kept.messages

        async def create_responses(
            self, request: _ResponsesRequest, *args: object, **options: object
        ) -> object:
            # Whoever has the id can read the conversation, so no caller may choose or guess it.
            request.request_id = f"resp_{secrets.token_hex(24)}"
            return await super().create_responses(request, *args, **options)

        def create_error_response(self, *args: object, **options: object) -> object:
            is_not_found = options.get("status_code") == HTTPStatus.NOT_FOUND
            if is_not_found and options.get("param") == "response_id":
                options["message"] = _NOT_FOUND if self.enable_store else _NOT_KEPT
            return super().create_error_response(*args, **options)

    replace("kept_responses", {"State.openai_serving_responses": Responses}, on={"State": state})
