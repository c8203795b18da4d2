"""vLLM's own HTTP connection under the guard. Every server here listens on loopback."""

import asyncio
import contextlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from vllm_worker.engine.patches import media_guard

PRIVATE, PRETEND_PUBLIC = "127.0.0.1", "127.0.0.2"


@contextlib.contextmanager
def serving(host):
    """Answers /to/<url> with a redirect, anything else with "media"; counts its connections."""

    class Handler(BaseHTTPRequestHandler):
        def setup(self):
            server.connections += 1
            super().setup()

        def do_GET(self):
            target = self.path.partition("/to/")[2]
            self.send_response(302 if target else 200)
            self.send_header("Location", f"http://{target}")
            self.end_headers()
            self.wfile.write(b"media")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        server.connections = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def private():
    with serving(PRIVATE) as server:
        yield server


@pytest.fixture
def public():
    with serving(PRETEND_PUBLIC) as server:
        yield f"http://{PRETEND_PUBLIC}:{server.server_port}"


@pytest.fixture(params=["async", "sync"])
def fetch(request, monkeypatch):
    from vllm import connections

    connection = connections.HTTPConnection()
    monkeypatch.setattr(connections, "global_http_connection", connection)
    is_public = media_guard.is_public
    monkeypatch.setattr(media_guard, "is_public", lambda ip: ip == PRETEND_PUBLIC or is_public(ip))
    media_guard.install_media_guard()

    async def fetch_async(url):
        async with await connection.get_async_client():
            return await connection.async_get_bytes(url, timeout=5)

    if request.param == "sync":
        return lambda url: connection.get_bytes(url, timeout=5)
    return lambda url: asyncio.run(fetch_async(url))


def test_a_public_address_is_fetched_through_redirects(fetch, public):
    assert fetch(f"{public}/to/{public.removeprefix('http://')}/a.png") == b"media"


@pytest.mark.parametrize(
    "start", ["http://127.0.0.1", "https://127.0.0.1", "http://localhost", "http://[::ffff:7f00:1]"]
)
def test_a_private_address_is_never_connected_to(fetch, private, start):
    with pytest.raises(Exception, match="not a public address"):
        fetch(f"{start}:{private.server_port}/a.png")
    assert private.connections == 0


@pytest.mark.parametrize("host", [PRIVATE, "localhost"])
def test_a_redirect_cannot_lead_to_a_private_address(fetch, public, private, host):
    with pytest.raises(Exception, match="not a public address"):
        fetch(f"{public}/to/{host}:{private.server_port}/a.png")
    assert private.connections == 0


def test_a_name_is_judged_by_the_address_it_has_at_each_connection(fetch, public, monkeypatch):
    answers, resolve = [PRIVATE, PRETEND_PUBLIC], socket.getaddrinfo

    def rebinding(host, *args, **kwargs):
        return resolve(answers.pop() if host == "localhost" else host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", rebinding)
    # With aiodns installed, aiohttp would not ask the socket module.
    monkeypatch.setattr("aiohttp.connector.DefaultResolver", media_guard.aiohttp.ThreadedResolver)
    url = public.replace(PRETEND_PUBLIC, "localhost")
    assert fetch(url) == b"media"
    with pytest.raises(Exception, match="not a public address"):
        fetch(url)


def test_a_proxy_cannot_hide_the_address(fetch, public, private, monkeypatch):
    monkeypatch.setenv("http_proxy", public)
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(Exception, match="not a public address"):
        fetch(f"http://{PRIVATE}:{private.server_port}/a.png")


def test_only_globally_routed_addresses_count_as_public():
    # Judged as text: nothing is dialled.
    private = "0.0.0.0 10.1.2.3 100.64.0.1 169.254.1.1 172.16.0.1 192.168.1.1 224.0.0.1 :: ::1"
    private += " fd00::1 fe80::1%eth0 fec0::1 ::ffff:10.1.2.3 64:ff9b::a01:203 2002:a01:203::"
    assert [address for address in private.split() if media_guard.is_public(address)] == []
    assert all(map(media_guard.is_public, ["93.184.216.34", "2606:2800::1", "64:ff9b::5db8:d822"]))
