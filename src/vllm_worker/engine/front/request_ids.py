"""Lets a call abort only the requests that it has sent itself.

vLLM aborts by the id that the caller gave, and so aborts every request with that id. If two callers
sent the same X-Request-Id, the one who hangs up would end the other's transcription.
"""

import weakref
from collections.abc import Callable, Iterable

from vllm_worker.engine.call import Call, current_call
from vllm_worker.engine.front.protocols import CoreRequest, InputProcessor
from vllm_worker.engine.patches.replacing import replace

_Assign = Callable[[CoreRequest], None]


class SentRequests:
    def __init__(self, processor: InputProcessor) -> None:
        # For each call: the id that the caller gave, and the unique one that vLLM made of it.
        self._sent: weakref.WeakKeyDictionary[Call, list[tuple[str, str]]]
        self._sent = weakref.WeakKeyDictionary()
        replace(
            "own_aborts",
            {"InputProcessor.assign_request_id": self._noting},
            on={"InputProcessor": processor},
        )

    def own_ids(self, given: str | Iterable[str]) -> list[str] | None:
        """The unique ids behind those given, or None if the current call may abort any request."""
        call = current_call.get()
        # That route is closed unless the owner opens it, and aborting is all that it is for.
        if call is None or call.request.path.endswith("/abort_requests"):
            return None
        wanted = {given} if isinstance(given, str) else set(given)
        return [unique for name, unique in self._sent.get(call, ()) if name in wanted]

    def _noting(self, assign: _Assign) -> _Assign:
        def assign_and_note(request: CoreRequest) -> None:
            assign(request)
            call = current_call.get()
            if call:
                ids = (request.external_req_id, request.request_id)
                self._sent.setdefault(call, []).append(ids)

        return assign_and_note
