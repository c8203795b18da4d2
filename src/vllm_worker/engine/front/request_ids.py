"""Lets a request abort only what it has sent itself.

vLLM aborts by the name that the caller gave, and so every request of that name. With the same
X-Request-Id, one caller who hangs up would end another's transcription.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from vllm_worker.engine.call import Call, current_call


def confine_aborts(llm: Any) -> None:
    sent: weakref.WeakKeyDictionary[Call, list[tuple[str, str]]] = weakref.WeakKeyDictionary()
    assign, abort = llm.input_processor.assign_request_id, llm.abort

    def assign_and_note(request: Any) -> None:
        assign(request)
        if call := current_call.get():
            sent.setdefault(call, []).append((request.external_req_id, request.request_id))

    async def abort_own(request_id: str | Iterable[str], internal: bool = False) -> None:
        call = current_call.get()
        # Those routes are closed unless the owner opens them, for just this purpose.
        if internal or call is None or call.request.path.endswith("/abort_requests"):
            await abort(request_id, internal=internal)
            return
        names = {request_id} if isinstance(request_id, str) else set(request_id)
        await abort([unique for name, unique in sent.get(call, ()) if name in names], internal=True)

    llm.input_processor.assign_request_id, llm.abort = assign_and_note, abort_own
