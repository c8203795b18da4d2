"""Lets the nodes of one engine agree on the model before vLLM starts, and name one that fails.

Every other node connects to the head on MASTER_PORT + 1 and sends one line of JSON; the head
answers with one. The connections then stay open, so that their closing tells of a death.
"""

import asyncio
import contextlib
import ipaddress
import json
import logging
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.privacy.addresses import owner_only
from vllm_worker.system.processes import NewProcesses, exit_now
from vllm_worker.vllm_facts.flag_names import FlagName

logger = logging.getLogger(__name__)

_PROTOCOL = 1
_VLLM_MASTER_PORT = 29501
_MAX_LINE_BYTES = 2**16
_REMINDER_SECONDS = 10
_PARTING_SECONDS = 5
_RESTART = "Read that node's log, then start all the nodes again."


class Cluster:
    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._size: int = flags.get(FlagName.NNODES, 1)
        self._rank: int = flags.get(FlagName.NODE_RANK, 0)
        self._host: str = flags.get(FlagName.MASTER_ADDR, "127.0.0.1")
        self._port: int = flags.get(FlagName.MASTER_PORT, _VLLM_MASTER_PORT) + 1
        self._peers: dict[socket.socket, str] = {}
        self._met = False
        self.is_head: bool = self._rank == 0 or self._size == 1
        self.has_other_nodes = self._size > 1

    def agree_on(self, identity: str, path: str) -> None:
        if not self.has_other_nodes:
            return
        self._met = True
        model = {"identity": identity, "path": path}
        if self.is_head:
            self._gather(model)
        else:
            self._join({"model": model})
        logger.info("all %d nodes have the model at %s", self._size, path)

    def give_up(self, error: WorkerError) -> None:
        """Tells the other nodes. A node that has not connected yet does so now, to say why."""
        if not self.is_head and not self._met:
            logger.error("%s", error)
            with contextlib.suppress(WorkerError):
                self._join(_bad_news(error))
        for peer in self._peers:
            with contextlib.suppress(OSError):
                _send(peer, _bad_news(error))
                peer.shutdown(socket.SHUT_RDWR)
            peer.close()
        self._peers.clear()

    def _gather(self, model: dict[str, str]) -> None:
        missing = set(range(1, self._size))
        with self._listen() as listener:
            while missing:
                logger.info("waiting for nodes %s on port %d", sorted(missing), self._port)
                try:
                    peer, _ = listener.accept()
                except TimeoutError:
                    continue
                peer.settimeout(_PARTING_SECONDS)
                hello = _receive(peer)
                if hello.get("protocol") != _PROTOCOL:  # a port probe, not a node
                    peer.close()
                    continue
                name = f"node {hello['rank']} {owner_only(hello['host'])}"
                self._add(peer, name)
                _check(hello, name, missing, model)
                missing.remove(hello["rank"])
        for peer in self._peers:
            with contextlib.suppress(OSError):  # it will be reported as lost
                _send(peer, {"go": True})

    def _listen(self) -> socket.socket:
        try:
            family, *_, address = socket.getaddrinfo(self._host, self._port)[0]
            host = str(address[0]) if ipaddress.ip_address(address[0]).is_loopback else ""
            listener = socket.create_server((host, self._port), family=family)
        except OSError as error:
            raise WorkerError(
                Code.NODE_FAILED,
                f"The head cannot listen for other nodes at {self._host}:{self._port}: {error}.",
                "Set MASTER_ADDR to the head's address, and keep MASTER_PORT + 1 free.",
                Blame.HOST,
            ) from None
        listener.settimeout(_REMINDER_SECONDS)
        return listener

    def _join(self, news: Mapping[str, object]) -> None:
        logger.info("waiting for the head at %s:%d", self._host, self._port)
        while True:  # the start-up deadline bounds this
            try:
                head = socket.create_connection((self._host, self._port), _REMINDER_SECONDS)
                break
            except OSError:
                time.sleep(0.2)
        self._add(head, f"the head ({self._host})")
        hello = {"protocol": _PROTOCOL, "rank": self._rank, "host": socket.gethostname()}
        with contextlib.suppress(OSError):
            _send(head, {**hello, **news})
        answer = _receive(head)
        if "go" not in answer:
            raise _failure(self._peers[head], answer)

    def _add(self, peer: socket.socket, name: str) -> None:
        peer.settimeout(None)
        # A host that loses power closes nothing.
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
            peer.setsockopt(socket.IPPROTO_TCP, option, 5)
        self._peers[peer] = name

    def lost_node(self, wait: float | None = 0) -> WorkerError | None:
        if not self._peers:
            return None
        for peer in select.select(list(self._peers), [], [], wait)[0]:
            return _failure(self._peers[peer], _receive(peer, socket.MSG_PEEK))
        return None

    def on_node_lost(self, callback: Callable[[WorkerError], None]) -> None:
        loop = asyncio.get_running_loop()

        def readable(peer: socket.socket) -> None:
            loop.remove_reader(peer)
            callback(_failure(self._peers[peer], _receive(peer, socket.MSG_PEEK)))

        for peer in self._peers:
            loop.add_reader(peer, readable, peer)

    @contextlib.contextmanager
    def watching_nodes(self, engine: NewProcesses) -> Iterator[None]:
        """vLLM would wait half an hour for a node that died while the engine starts."""
        if not self.has_other_nodes:
            yield
            return
        over = threading.Event()

        def watch() -> None:
            while not over.is_set():
                if self.lost_node(wait=0.2):
                    engine.kill()
                    over.wait(0.2)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        except WorkerError as error:
            raise self.lost_node() or error from None
        finally:
            over.set()
            watcher.join()

    def follow(self, argv: list[str]) -> NoReturn:
        from vllm_worker.engine.async_engine import follow_head

        def exit_with_head() -> None:
            logger.error("%s", self.lost_node(wait=None))
            exit_now(1)

        signal.setitimer(signal.ITIMER_REAL, 0)  # the head keeps the start-up deadline
        threading.Thread(target=exit_with_head, daemon=True).start()
        logger.info("node %d follows the head and takes no jobs", self._rank)
        try:
            follow_head(argv)
        except SystemExit:  # vLLM's answer to SIGTERM
            exit_now(0)
        except WorkerError as error:
            logger.error("%s", error)
            for head in self._peers:
                with contextlib.suppress(OSError):
                    _send(head, _bad_news(error))
        exit_now(1)


def _check(hello: dict[str, Any], name: str, missing: set[int], model: dict[str, str]) -> None:
    if "error" in hello:
        raise _failure(name, hello)
    if hello["rank"] not in missing:
        problem = "has a rank that is taken or not below NNODES"
    elif hello["model"] != model:
        problem = f"has the model {hello['model']}, but the head has {model}"
    else:
        return
    hint = "Give all nodes the same settings and files, and each its own NODE_RANK."
    raise WorkerError(Code.NODE_MISMATCH, f"{name} {problem}.", hint, Blame.DEPLOYMENT)


def _bad_news(error: WorkerError) -> dict[str, object]:
    return {"error": [error.code, error.message, error.hint, error.blame]}


def _failure(name: str, news: dict[str, Any]) -> WorkerError:
    if "error" not in news:
        return WorkerError(
            Code.NODE_LOST, f"The connection to {name} was lost.", _RESTART, Blame.HOST
        )
    code, message, hint, blame = news["error"]
    return WorkerError(Code.NODE_FAILED, f"On {name}: {code}: {message}", hint, Blame(blame))


def _send(peer: socket.socket, message: Mapping[str, object]) -> None:
    peer.sendall(json.dumps(message).encode() + b"\n")


def _receive(peer: socket.socket, flags: int = 0) -> dict[str, Any]:
    """The next line, or nothing if the peer has gone or is not one of ours."""
    try:
        line = peer.recv(_MAX_LINE_BYTES, flags) if flags else _read_line(peer)
        message = json.loads(line.partition(b"\n")[0])
    except (OSError, ValueError):
        return {}
    return message if isinstance(message, dict) else {}


def _read_line(peer: socket.socket) -> bytes:
    with peer.makefile("rb", buffering=0) as stream:
        return stream.readline(_MAX_LINE_BYTES)
