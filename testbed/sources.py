"""Sources on loopback: a stand-in for the Hub's API, and a real S3 server."""

import hashlib
import io
import json
import os
import socket
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from testbed.harness import wait_for

_SLICE = 2**20
Content = bytes | Path
KEY, SECRET, BUCKET = "test-access-key", "test-secret-key", "models"


def _describe(name: str, content: Content) -> dict[str, Any]:
    if name.endswith((".safetensors", ".bin")) and isinstance(content, Path):
        with content.open("rb") as file:
            digest, size = hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
    else:
        data = content.read_bytes() if isinstance(content, Path) else content
        size, digest = len(data), hashlib.sha256(data).hexdigest()
        if not name.endswith((".safetensors", ".bin")):
            blob_id = hashlib.sha1(b"blob %d\0%s" % (size, data)).hexdigest()
            return {"rfilename": name, "size": size, "blobId": blob_id}
    lfs = {"sha256": digest, "oid": digest, "size": size, "pointerSize": 130}
    return {"rfilename": name, "size": size, "blobId": digest[:40], "lfs": lfs}


def zero_some(path: Path) -> None:
    """Damages a downloaded file as a disk might: its size, header and time of writing stay."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the clock of files is coarse
        with path.open("r+b") as file:
            file.seek(before.st_size // 2)
            file.write(bytes(before.st_size // 4))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


class Hub(ThreadingHTTPServer):
    """`intercept` sees each request first, and returns true if it has answered.

    With `by_branch_only` it is a mirror that knows no commits, and has sizes only in the tree.
    """

    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), HubRequest)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs: dict[tuple[str, str], str] = {}
        self.commits: dict[str, dict[str, tuple[Content, dict[str, Any]]]] = {}
        self.requests: list[str] = []
        self.by_branch_only = False
        self.intercept: Callable[[HubRequest], object] = lambda request: False
        # Called with a file's name and a count, before each slice of it. It may wait, or raise.
        self.before_sending: Callable[[str, int], object] = lambda name, count: None

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients are killed on purpose."""

    def publish(self, repo: str, files: Mapping[str, Content], branch: str = "main") -> str:
        entries = {name: (content, _describe(name, content)) for name, content in files.items()}
        commit = hashlib.sha1(json.dumps([e for _, e in entries.values()]).encode()).hexdigest()
        self.commits[commit] = entries
        self.refs[repo.lower(), branch] = self.refs[repo.lower(), commit] = commit
        return commit

    @property
    def downloads(self) -> Counter[str]:
        paths = (line for line in self.requests if line.startswith("GET") and "/resolve/" in line)
        return Counter(line.split("/", 5)[5] for line in paths)


class HubRequest(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Hub

    def log_message(self, *_: Any) -> None:
        pass

    def reply(
        self, status: int, body: bytes = b"", length: int | None = None, **headers: str
    ) -> bool:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
        return True

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        self.server.requests.append(f"{self.command} {unquote(path)}")
        if not self.server.intercept(self):
            self._route([unquote(part) for part in path.removeprefix("/api/models").split("/")])

    do_HEAD = do_GET

    def _route(self, parts: list[str]) -> bool:
        repo, (action, revision, *rest) = "/".join(parts[1:3]), parts[3:] or ["revision", "main"]
        if self.server.by_branch_only and revision in self.server.commits:
            return self.reply(404)
        if not (commit := self.server.refs.get((repo.lower(), revision))):
            known = any(name == repo.lower() for name, _ in self.server.refs)
            status = 404 if known or "Authorization" in self.headers else 401
            return self.reply(status, X_Error_Code="RevisionNotFound" if known else "RepoNotFound")
        files = self.server.commits[commit]
        entries = [entry for _, entry in files.values()]
        if action == "revision":
            names = [{"rfilename": name} for name in files]
            siblings = names if self.server.by_branch_only else entries
            info = {"id": repo, "sha": commit, "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if action == "tree":
            tree = [
                {**e, "type": "file", "path": e["rfilename"], "oid": e["blobId"]} for e in entries
            ]
            return self.reply(200, json.dumps(tree).encode())
        if (name := "/".join(rest)) not in files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        content, entry = files[name]
        first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
        start, stop = int(first), min(int(last) + 1 if last else entry["size"], entry["size"])
        etag = entry["lfs"]["sha256"] if "lfs" in entry else entry["blobId"]
        status = 206 if "Range" in self.headers else 200
        self.reply(status, b"", stop - start, ETag=f'"{etag}"', X_Repo_Commit=commit)
        if self.command == "GET":
            with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
                for at in range(start, stop, _SLICE):
                    count = min(_SLICE, stop - at)
                    self.server.before_sending(name, count)
                    file.seek(at)
                    self.wfile.write(file.read(count))
        return True


class S3:
    def __init__(self, url: str) -> None:
        import boto3

        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": url,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "TOS_ACCESS_KEY": KEY,
            "TOS_SECRET_KEY": SECRET,
            "TOS_ENDPOINT": url,
            "TOS_REGION": "us-east-1",
        }
        self.client = boto3.Session(KEY, SECRET).client("s3", "us-east-1", endpoint_url=url)

    def upload(self, prefix: str, files: Mapping[str, Content]) -> None:
        for name, content in files.items():
            if isinstance(content, Path):
                self.client.upload_file(str(content), BUCKET, f"{prefix}/{name}")
            else:
                self.client.put_object(Bucket=BUCKET, Key=f"{prefix}/{name}", Body=content)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def seaweedfs(folder: Path) -> Iterator[S3]:
    """SeaweedFS (`weed` on PATH), on loopback only and with its telemetry off."""
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [
        *("weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-s3", "-s3.ip.bind=127.0.0.1", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"),
        *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
        *("-volume.max=64", "-volume.minFreeSpace=100MiB"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    environment = {"PATH": os.environ["PATH"]}
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=environment)

    def listening() -> bool:
        assert server.poll() is None, (folder / "log").read_text()[-3000:]
        with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
            return True
        return False

    try:
        wait_for(listening, 90, "SeaweedFS")
        s3 = S3(f"http://127.0.0.1:{ports['s3.port']}")
        s3.client.create_bucket(Bucket=BUCKET)
        yield s3
    finally:
        server.kill()
        server.wait()
