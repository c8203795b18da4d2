"""How long each phase of the start took, for the log and for /worker/status."""

import contextlib
from collections.abc import Iterator

from vllm_worker.system.processes import process_age


class Phases:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.total = 0.0
        self._record("python")

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A phase gets all the time since the last one that succeeded, so the sum is the total."""
        yield
        self._record(name)

    def _record(self, name: str) -> None:
        now = process_age()
        self.seconds[name] = round(self.seconds.get(name, 0) + now - self.total, 2)
        self.total = now

    def __str__(self) -> str:
        return " ".join(f"{name}={seconds:.2f}" for name, seconds in self.seconds.items())
