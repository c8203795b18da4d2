"""Rounds in which eight workers fetch one model to one volume at once, and some are killed."""

import hashlib
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

import vllm_worker.store.download.hub  # noqa: F401  (imported once here, not in every worker)
from testbed.made_up_models import REPO, read, tiny_model
from testbed.sources import Hub
from vllm_worker.store import Access, HubRepo, Needs, Store, find_places
from vllm_worker.store.cache import lease

WORKERS = 8
FILES = tiny_model(shard_size=6 * 2**20)
FORK = multiprocessing.get_context("fork")


def serve(pipe: Connection) -> None:
    with Hub() as hub:
        hub.publish(REPO, FILES)
        pipe.send(hub.url)
        while pipe.recv():
            pipe.send(hub.downloads)
            hub.requests.clear()


def work(root: Path, number: int, leases: bool) -> None:
    if not leases:
        lease.Lease.acquire = lambda *_: None
    environ = {"XDG_CACHE_HOME": str(root / "home"), "BAKED_MODEL_DIR": str(root / "none")}
    places = find_places(environ, base_path=root, local_dir=root / f"local-{number}")
    view = Store(places, Access(variables=os.environ)).resolve(HubRepo(REPO), Needs()).path
    sys.exit(read(view) != FILES)


def wrong_files(root: Path) -> list[Path]:
    """Anything under a public name must be whole and right, at every moment."""
    wrong = [p for p in root.glob("*/hub/*/snapshots/*/[!.]*") if p.read_bytes() != FILES[p.name]]
    for blob in root.glob("*/hub/*/blobs/[!.]*"):
        data = blob.read_bytes()
        as_git = hashlib.sha1(b"blob %d\0%s" % (len(data), data))
        if blob.name not in (hashlib.sha256(data).hexdigest(), as_git.hexdigest()):
            wrong.append(blob)
    return wrong


def one_round(seed: int, *, leases: bool, duration: float = 0) -> Counter[str]:
    """Kills fall within `duration`; there are none if it is 0."""
    chance, counts = random.Random(seed), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        workers = [FORK.Process(target=work, args=(root, n, leases)) for n in range(WORKERS)]
        for worker in workers:
            worker.start()
        victims = chance.sample(workers, chance.randint(1, WORKERS)) if duration else []
        for victim in victims:
            time.sleep(chance.uniform(0, 1.5 * duration / len(victims)))
            victim.kill()
            counts["wrong"] += len(wrong_files(root))
        for worker in workers:
            worker.join()
            counts[{0: "finished", -9: "killed"}.get(worker.exitcode or 0, "failed")] += 1
        counts["cut in mid-file"] += len(list(root.glob("*/hub/*/blobs/.*")))
        latecomer = FORK.Process(target=work, args=(root, WORKERS, leases))
        latecomer.start()
        latecomer.join()
        counts["failed"] += latecomer.exitcode != 0
        counts["wrong"] += len(wrong_files(root))
    return counts


def run(rounds: int) -> int:
    """Returns an exit status. It forks, which is only safe in a process without threads."""
    ours, theirs = FORK.Pipe()
    FORK.Process(target=serve, args=(theirs,), daemon=True).start()
    os.environ["HF_ENDPOINT"] = ours.recv()

    counts = one_round(0, leases=True)
    ours.send(True)
    once = ours.recv() == dict.fromkeys(FILES, 1)
    print(f"with leases: every file downloaded exactly once: {once}")
    started = time.monotonic()
    counts += one_round(0, leases=False)
    duration = 0.7 * (time.monotonic() - started)
    for seed in range(rounds):
        counts += one_round(seed, leases=False, duration=duration)
    names = ("finished", "killed", "cut in mid-file", "failed", "wrong")
    print(f"without, {rounds} rounds:", ", ".join(f"{counts[name]} {name}" for name in names))
    return 0 if once and not counts["wrong"] and not counts["failed"] else 1
