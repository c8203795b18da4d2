"""`make kernels`: lists the Triton kernels that a start compiles, for the image to bake."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from testbed.rehearsal.stage import JOB, Gpus, Stage
from vllm_worker.engine.kernels.baking import LIST, SEEN_ON
from vllm_worker.vllm_facts.images import release_of

# Triton derives its other options from the GPU.
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "launch_pdl", "debug", "instrumentation_mode")
# The sampler has one variant for a multiple of 16,384 tokens, and one for other sizes.
_VOCABULARIES = (49152, 151936)
_NOTING_KERNELS = """
import triton, vllm_worker
def note(compile, **_):
    with open({path!r}, "a") as file:
        print(compile["specialization_data"], file=file)
triton.knobs.runtime.jit_cache_hook = note
vllm_worker.start()
"""


def _kernels_of_a_start(stage: Stage, capability: int) -> list[dict[str, Any]]:
    notes = stage.folder / f"kernels-{capability}.jsonl"
    script = stage.folder / "noting_kernels.py"
    script.write_text(_NOTING_KERNELS.format(path=str(notes)))
    for vocabulary in _VOCABULARIES:
        model = stage.model("qwen3", vocab_size=vocabulary)
        words = (script, "--test_input", json.dumps({"input": JOB}))
        done = stage.run(*words, gpus=Gpus(capability, 80), MODEL_NAME=model, TORCH_COMPILE="false")
        done.check_returncode()
    kernels = [json.loads(line) for line in dict.fromkeys(notes.read_text().splitlines())]
    for kernel in kernels:
        del kernel["key"], kernel["target"]
        kernel["options"] = {name: kernel["options"][name] for name in _OPTIONS}
    return kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", help="a release of vLLM, such as 0.36.0")
    version = parser.parse_args().version
    with tempfile.TemporaryDirectory() as folder:
        stage = Stage(version, Path(folder))
        seen = {
            str(capability): _kernels_of_a_start(stage, capability)
            for capability in sorted(set(SEEN_ON.values()))
        }
    listed = json.loads(LIST.read_text()) | {release_of(version): seen}
    text = json.dumps(dict(sorted(listed.items())), separators=(",", ":"))
    LIST.write_text(text.replace('{"name":', '\n{"name":') + "\n")


if __name__ == "__main__":
    main()
