"""How long checking a model of DeepSeek-R1's shape takes, and one with ten times the shards.

python -m benchmarks.store_check

The shards are sparse files with real headers. Each run is a new process.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from testbed.made_up_models import INDEX, SHARDS, as_json, tiny_model, without, write

SHARD_BYTES = 700 * 10**9 // 163
TENSORS_PER_SHARD = 564  # about 92,000 in all, as in DeepSeek-R1
RUNS = 5
CHECK = """if True:
    import json, logging, re, sys, time
    from pathlib import Path
    started = time.perf_counter()
    from vllm_worker.store import Access
    from vllm_worker.store import Folder
    from vllm_worker.store import Needs
    from vllm_worker.store import Store
    from vllm_worker.store import find_places
    root = Path(sys.argv[1])
    places = find_places({}, base_path=root / "none", local_dir=root / sys.argv[2])
    imported = time.perf_counter()
    found = Store(places, Access()).resolve(Folder(root / "model"), Needs())
    ended = time.perf_counter()
    peak = int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps([ended - started, ended - imported, peak / 1000, len(found.weight_files)]))
"""


def make_model(folder: Path, shards: int) -> None:
    write(folder, without(tiny_model(), *SHARDS))
    size, weight_map = SHARD_BYTES // TENSORS_PER_SHARD, {}
    for shard in range(1, shards + 1):
        name = f"model-{shard:05}-of-{shards:06}.safetensors"
        tensors = {
            f"model.layers.{shard}.mlp.experts.{number}.down_proj.weight": {
                "dtype": "F8_E4M3",
                "shape": [size],
                "data_offsets": [number * size, (number + 1) * size],
            }
            for number in range(TENSORS_PER_SHARD)
        }
        header = as_json(tensors)
        with (folder / name).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(8 + len(header) + size * TENSORS_PER_SHARD)
        weight_map |= dict.fromkeys(tensors, name)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}, indent=2))


def measure(shards: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as root:
        make_model(Path(root, "model"), shards)
        command = [sys.executable, "-c", CHECK, root]
        runs = [json.loads(subprocess.check_output([*command, f"local{n}"])) for n in range(RUNS)]
    total, checking, memory, found = map(statistics.median, zip(*runs, strict=True))
    assert found == shards
    print(f"{shards} shards: {total:.2f} s ({checking:.2f} s without imports), {memory:.0f} MB")
    return total, memory


def main() -> int:
    (seconds, memory), (tenfold, _) = measure(163), measure(1630)
    print(f"ten times the shards take {tenfold / seconds:.1f} times as long")
    return 0 if seconds < 1 and memory < 200 and tenfold <= 10 * seconds else 1


if __name__ == "__main__":
    sys.exit(main())
