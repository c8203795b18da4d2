"""Compares `plan` with what vLLM works out on the null GPU, for a folder of real configs.

    python -m testbed.rehearsal.real_configs FOLDER

The folder holds NAME_config.json and, where a model has one, NAME_hf_quant_config.json. vLLM's
answers are kept there too, so a second run only compares.
"""

import json
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from testbed.rehearsal.installation import PINNED
from testbed.rehearsal.stage import HOPPER, Gpus, Stage
from vllm_worker.sizing.config import with_quant_file
from vllm_worker.sizing.kv_cache import kv_cache

_MODELS_IN_A_RUN = 12

# Code that adds up the bytes which vLLM's layers ask for each token, and for each sequence.
CACHE_SIZES = """
import math

def cache_sizes(specs):
    tokens = state = 0
    for spec in specs[0].values():
        if hasattr(spec, "shapes"):
            state += sum(math.prod(s) * d.itemsize for s, d in zip(spec.shapes, spec.dtypes))
        else:
            tokens += spec.page_size_bytes / spec.block_size
    return tokens, state
"""
# Forks once for each model, builds that without weights, and notes what its layers ask for.
_ASK_VLLM = """
import json, os, signal, sys, torch
from vllm import LLM
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models import registry
from vllm.v1.engine import core
from vllm.v1.worker.gpu_worker import Worker
import vllm.model_executor.model_loader.base_loader as loading
import vllm.v1.worker.gpu.model_runner, vllm.model_executor.warmup.kernel_warmup

def note(**answer):
    with open(sys.argv[1] + "/" + os.path.basename(folder), "w") as file:
        json.dump(answer, file)
    os._exit(0)

def report(config, specs, memory):
    tokens, state = cache_sizes(specs)
    note(tokens=tokens, state=state, weights=weights)

def count(model, *_):
    global weights
    weights = sum(parameter.nbytes for parameter in model.parameters())

def without_memory(*args, build=loading.initialize_model, **options):
    with torch.device("meta"):
        return build(*args, **options)

loading.initialize_model = without_memory
registry._run_in_subprocess = lambda work: work()
Worker.determine_available_memory = lambda self: 2**30
DummyModelLoader.load_weights = lambda *_: None
loading.process_weights_after_loading = count
core.get_kv_cache_configs = report
for folder in sys.argv[2:]:
    if os.fork():
        os.wait()
        continue
    signal.alarm(90)
    try:
        LLM(folder, load_format="dummy", enforce_eager=True, skip_tokenizer_init=True,
            language_model_only=True, max_model_len=4096)
    except BaseException as error:
        note(error=f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
"""


def ask_vllm(configs: Path, capability: int, names: list[str]) -> dict[str, dict]:
    answers = configs / f"vllm-{PINNED}-{capability}"
    answers.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        stage = Stage(PINNED, Path(scratch))
        folders = [stage.folder / name for name in names if not (answers / name).exists()]
        for folder in folders:
            folder.mkdir()
            for file in configs.glob(f"{folder.name}_*config.json"):
                shutil.copy(file, folder / file.name.removeprefix(f"{folder.name}_"))
            config = json.loads((folder / "config.json").read_text())
            for part in (config, config.get("text_config") or {}):
                part.pop("auto_map", None)  # the code is not here, and vLLM has its own
            (folder / "config.json").write_text(json.dumps(config))
        if folders:
            gpus, variables = Gpus(capability, 4000), {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            done = stage.run(
                "-c", CACHE_SIZES + _ASK_VLLM, answers, *folders, gpus=gpus, **variables
            )
            (answers / "log").write_text(done.stdout + done.stderr)
    files = (answers / name for name in names)
    return {file.name: json.loads(file.read_text()) for file in files if file.exists()}


def planned_config(configs: Path, name: str) -> dict:
    beside = configs / f"{name}_hf_quant_config.json"
    config = json.loads((configs / f"{name}_config.json").read_text())
    return with_quant_file(config, json.loads(beside.read_text()) if beside.exists() else {})


def verdict(config: dict, answer: dict) -> tuple[str, str]:
    """How the plan compares with vLLM's answer, and the details."""
    if "error" in answer:
        return "not built", answer["error"][:150]
    cache = kv_cache(config, {})
    pairs = ((cache.all_bytes_a_token, answer["tokens"]), (cache.state_bytes, answer["state"]))
    details = "bytes of a token and of a state: " + ", ".join(f"{a} for {b:.0f}" for a, b in pairs)
    if all(abs(ours - theirs) <= 0.01 * theirs for ours, theirs in pairs):
        return "equal", ""
    return "differs, and plan warns" if cache.doubt else "WRONG", details


def main() -> None:
    configs = Path(sys.argv[1])
    files = (file.name for file in configs.glob("*_config.json") if "hf_quant" not in file.name)
    names = sorted(name.removesuffix("_config.json") for name in files)
    counts = Counter()
    for first in range(0, len(names), _MODELS_IN_A_RUN):
        some = names[first : first + _MODELS_IN_A_RUN]
        answers = ask_vllm(configs, HOPPER.capability, some)
        for name in some:
            answer = answers.get(name, {"error": "vLLM gave no answer in time"})
            kind, details = verdict(planned_config(configs, name), answer)
            counts[kind] += 1
            print(f"{name}: {kind}. {details}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["WRONG"]))


if __name__ == "__main__":
    main()
