"""Where start-up time went."""

from vllm_worker.system.processes import process_age


class Phases:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.total = 0.0
        self.last = "python"
        self.done("python")

    def done(self, name: str) -> None:
        now = process_age()
        self.seconds[name] = round(self.seconds.get(name, 0) + now - self.total, 2)
        self.total, self.last = now, name

    def __str__(self) -> str:
        return " ".join(f"{name}={seconds:.2f}" for name, seconds in self.seconds.items())
