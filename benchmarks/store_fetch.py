"""`vllm-worker fetch` against `hf download` and boto3's transfer, from the same loopback sources.

python -m benchmarks.store_fetch [--runs 5] [--shard-mb 256]

Needs SeaweedFS (`weed`) on PATH. Times are of whole commands, run in turn.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from testbed.harness import worker_environment
from testbed.made_up_models import INDEX, REPO, SHARDS, as_json, tiny_model, without, write
from testbed.sources import BUCKET, Hub, seaweedfs

SHARD_COUNT = 4
BOTO3 = """if True:
    import os, sys, boto3
    from boto3.s3.transfer import TransferConfig, create_transfer_manager
    bucket, folder = sys.argv[1:]
    client = boto3.client("s3")
    os.makedirs(folder)
    with create_transfer_manager(client, TransferConfig()) as manager:
        keys = [entry["Key"] for entry in client.list_objects_v2(Bucket=bucket)["Contents"]]
        for job in [manager.download(bucket, k, f"{folder}/{k.split('/')[1]}") for k in keys]:
            job.result()
"""


def make_model(folder: Path, shard_bytes: int) -> dict[str, Path]:
    names = [f"model-{n:05}-of-{SHARD_COUNT:05}.safetensors" for n in range(1, SHARD_COUNT + 1)]
    index = as_json(weight_map=dict(enumerate(names)))
    write(folder, without(tiny_model(), *SHARDS) | {INDEX: index})
    header = as_json(w={"dtype": "U8", "shape": [shard_bytes], "data_offsets": [0, shard_bytes]})
    for name in names:
        with (folder / name).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.writelines(os.urandom(2**20) for _ in range(shard_bytes // 2**20))
    return {path.name: path for path in folder.iterdir()}


def timed(command: list[str], environment: dict[str, str], out: Path, size: int) -> list[float]:
    os.sync()  # or one command would pay for the writes of the one before
    started = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, env=environment, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    process.wait()
    fetched = sum(path.stat().st_size for path in out.glob("*.safetensors"))
    assert (status, fetched) == (0, size), command
    shutil.rmtree(out)
    return [seconds, usage.ru_maxrss / 1000]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--shard-mb", type=int, default=256)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Hub() as hub:
        root, tools = Path(folder), Path(sys.executable).parent
        files, out = make_model(root / "model", arguments.shard_mb * 2**20), root / "out"
        size = sum(path.stat().st_size for path in files.values() if path.suffix != ".json")
        hub.publish(REPO, files)
        ours = [str(tools / "vllm-worker"), "fetch", "--local-dir", folder, "--model-name", "out"]
        commands = {
            "Hub, ours": [*ours, REPO],
            "Hub, hf download": [str(tools / "hf"), "download", REPO, "--local-dir", str(out)],
            "S3, ours": [*ours, f"s3://{BUCKET}/model"],
            "S3, boto3": [sys.executable, "-c", BOTO3, BUCKET, str(out)],
        }
        with seaweedfs(write(root / "s3", {})) as s3:
            s3.upload("model", files)
            environment = worker_environment(
                HF_ENDPOINT=hub.url,
                HF_HOME=str(root / "home"),
                HF_HUB_DISABLE_TELEMETRY="1",
                HF_HUB_DISABLE_UPDATE_CHECK="1",
                **s3.environment,
            )
            runs = [
                [timed(command, environment, out, size) for command in commands.values()]
                for _ in range(arguments.runs)
            ]
    medians = []
    for name, results in zip(commands, zip(*runs, strict=True), strict=True):
        seconds, memory = zip(*results, strict=True)
        medians.append(statistics.median(seconds))
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        speed = f"{size / 1e6 / medians[-1]:.0f} MB/s"
        print(f"{name:<18}{medians[-1]:.2f} s ({spread}), {speed}, peak {max(memory):.0f} MB")
    ratios = medians[0] / medians[1], medians[2] / medians[3]
    print("our time over theirs: Hub {:.2f}, S3 {:.2f}".format(*ratios))
    return 0 if max(ratios) <= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
