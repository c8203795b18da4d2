"""Makes a stand-in Hub speak as much of Xet as a download needs: one block of plain chunks."""

import json

from testbed.sources import Hub, HubRequest

_HASH = "ab" * 32
_CHUNK = 2**16


def serve_by_xet(hub: Hub, name: str, content: bytes) -> None:
    chunks = [content[at : at + _CHUNK] for at in range(0, len(content), _CHUNK)]
    sizes = (len(chunk).to_bytes(3, "little") for chunk in chunks)
    block = b"".join(b"\0%s\0%s%s" % (n, n, chunk) for n, chunk in zip(sizes, chunks, strict=True))
    everything = {"start": 0, "end": len(chunks)}
    place = {"url": f"{hub.url}/block", "url_range": {"start": 0, "end": len(block) - 1}}

    def answer(request: HubRequest) -> bool:
        def reply(body: object) -> bool:
            return request.reply(200, json.dumps(body).encode(), Content_Type="application/json")

        if request.command == "HEAD" and request.path.endswith(name):
            return request.reply(200, X_Xet_Hash=_HASH, X_Xet_Refresh_Route=f"{hub.url}/token")
        if request.path == "/token":
            return reply({"accessToken": "token", "exp": 2**33, "casUrl": hub.url})
        if request.path == "/block":
            return request.reply(206, block)
        if request.path.startswith("/v2/"):
            return request.reply(404)
        if not request.path.startswith("/v1/reconstructions/"):
            return False
        start = int(request.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        if start >= len(content):
            return request.reply(416)
        return reply(
            {
                "offset_into_first_range": start,
                "terms": [{"hash": _HASH, "unpacked_length": len(content), "range": everything}],
                "fetch_info": {_HASH: [{"range": everything, **place}]},
            }
        )

    hub.intercept = answer
