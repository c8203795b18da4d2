"""`make bench`: this worker and vLLM's own server, in turn. docs/performance.md has the method."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from benchmarks import (
    adapters,
    arrival,
    batch_file,
    chart,
    cuda_start,
    first_start,
    hashing,
    isolation,
    large_weights,
    layers,
    loop,
    servers,
    throughput,
)
from benchmarks.servers import Server
from testbed.harness import MODEL
from vllm_worker.engine.device import find_device

WARM, EMPTY = "s to first result, model on the volume", "s to first result, empty volume"
MEMORY = "MB of memory (PSS)"
POST_LATENCY = 0.15
MODULES = {
    "first": first_start,
    "cuda": cuda_start,
    "weights": large_weights,
    "arrival": arrival,
    "adapters": adapters,
    "sharing": isolation,
    "hashing": hashing,
    "file": batch_file,
}
PARTS = ["start", "throughput", "loop", *MODULES, "isolation", "batches"]


class Results:
    def __init__(self) -> None:
        self.samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.phases: dict[str, list[dict[str, float]]] = defaultdict(list)
        self.greedy_texts: set[str] = set()

    def add(self, row: str, side: str, value: float) -> None:
        print(f"  {side}: {value:.2f} {row}", file=sys.stderr, flush=True)
        self.samples[row][side].append(value)

    def add_all(self, samples: Iterable[tuple[str, str, float]]) -> None:
        for sample in samples:
            self.add(*sample)

    def add_start(self, row: str, side: str, server: Server) -> None:
        self.add(row, side, server.seconds_to_first_result)
        if server.endpoint:
            self.phases[row].append(server.endpoint.worker_status()["startup"]["phases"])

    def median(self, row: str, side: str) -> float:
        return statistics.median(self.samples[row][side])

    def table(self) -> str:
        lines = ["| Measure | Ours | Baseline | Ratio |", "| --- | --- | --- | --- |"]
        for row, sides in self.samples.items():
            cells = [_spread(sides[side]) for side in ("ours", "baseline")]
            pairs = zip(sides["ours"], sides["baseline"], strict=False)
            ratios = [ours / baseline for ours, baseline in pairs]
            cells.append(f"{statistics.median(ratios):.2f}" if ratios else "")
            lines.append(f"| {row} | {' | '.join(cells)} |")
        return "\n".join(lines)

    def median_phases(self, row: str) -> dict[str, float]:
        runs = self.phases[row]
        return {name: statistics.median(run[name] for run in runs) for name in runs[0]}

    def chart(self) -> str:
        bars, phases = {}, {}
        for row, case in ((WARM, "on the volume"), (EMPTY, "empty volume")):
            bars[f"vLLM, {case}"] = self.median(row, "baseline")
            bars[f"ours, {case}"] = self.median(row, "ours")
            phases[f"ours, {case}"] = self.median_phases(row)
        return chart.draw(bars, phases)


def _spread(values: list[float]) -> str:
    if not values:
        return ""
    digits = 0 if min(values) >= 1000 else 1
    middle, low, high = (f"{f(values):,.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def _measure_serving(results: Results, side: str, server: Server) -> None:
    greedy = server.complete({**servers.FIRST_REQUEST, "max_tokens": 32})
    results.greedy_texts.add(greedy["choices"][0]["text"])
    throughput.tokens_per_second(server, 30, 8)  # memory is read after some work
    results.add(MEMORY, side, server.memory_mb())


def _measure_streaming(results: Results, server: Server) -> None:
    assert server.endpoint
    server.endpoint.set_latency(POST_LATENCY)
    parameters = {"max_tokens": 64, "temperature": 0, "ignore_eos": True}
    for side, stream in (("ours", True), ("baseline", False)):
        started = time.monotonic()
        reply = server.endpoint.runsync(
            {"prompt": "Once upon a time", "stream": stream, "sampling_params": parameters}
        )
        assert reply["status"] == "COMPLETED", reply
        row = "s for a streamed reply at 150 ms a POST (baseline: whole)"
        results.add(row, side, time.monotonic() - started)


def _round(results: Results, model: str, volume: Path, caches: Path) -> None:
    with servers.ours(model, volume) as server:
        results.add_start(WARM, "ours", server)
        _measure_serving(results, "ours", server)
        _measure_streaming(results, server)
    with servers.baseline(model, volume, caches, offline=True) as server:
        results.add_start(WARM, "baseline", server)
        _measure_serving(results, "baseline", server)
    with tempfile.TemporaryDirectory() as empty, servers.ours(model, Path(empty)) as server:
        results.add_start(EMPTY, "ours", server)
    with (
        tempfile.TemporaryDirectory() as empty,
        servers.baseline(model, Path(empty), caches, offline=False) as server,
    ):
        results.add_start(EMPTY, "baseline", server)


def _against_vllm(results: Results, model: str, rounds: int, with_throughput: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        volume, caches = Path(folder, "volume"), Path(folder, "caches")
        volume.mkdir()
        print("filling the volume and both sides' caches", file=sys.stderr)
        with servers.baseline(model, volume, caches, offline=False):
            pass
        with servers.ours(model, volume) as server:
            assert server.endpoint
            server.endpoint.wait_log("start-up cache published", timeout=300)
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
            _round(results, model, volume, caches)
        if with_throughput:
            results.add_all(throughput.measure(model, volume, caches))


def _without_engine(results: Results) -> None:
    results.add("tokens/s through our layers alone, 256 streams", "ours", layers.measure())
    for side, ms in zip(("ours", "baseline"), layers.handler_cost(), strict=True):
        results.add("ms a job, a user's pass-through handler (baseline: the stock one)", side, ms)
    timings = loop.measure()
    for case, label in (("idle", "idle"), ("full", "all slots taken")):
        for side, name in (("ours", "ours"), ("baseline", "stock")):
            row = f"ms the loop adds to a job, {label} (baseline: the SDK's)"
            results.add(row, side, timings[name][case]["median_ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, default=Path("build/startup.svg"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()

    results = Results()
    if {"start", "throughput"} & set(args.only):
        rounds = args.rounds if "start" in args.only else 0
        _against_vllm(results, args.model, rounds, "throughput" in args.only)
    if "loop" in args.only:
        _without_engine(results)
    for part, module in MODULES.items():
        if part in args.only:
            results.add_all(module.measure(args.rounds))

    print(f"{args.model} on {find_device(os.environ)}: medians (range), {args.rounds} rounds\n")
    print(results.table(), end="\n\n")
    single_jobs, batches = "isolation" in args.only, "batches" in args.only
    if single_jobs or batches:
        for row in isolation.table(single_jobs=single_jobs, batches=batches):
            print(row, flush=True)
        print()
    if "start" not in args.only:
        return
    for row in (WARM, EMPTY):
        phases = " ".join(f"{k}={v:.2f}" for k, v in results.median_phases(row).items())
        print(f"{row}: {phases}")
    args.chart.parent.mkdir(parents=True, exist_ok=True)
    args.chart.write_text(results.chart())
    print(f"chart: {args.chart}")
    if len(results.greedy_texts) > 1:
        sys.exit(f"greedy text differs between runs: {results.greedy_texts}")
    print("greedy text is the same in every run of both sides")


if __name__ == "__main__":
    main()
