"""Writes the facts of the image's vLLM into the package, for installs that have no vLLM."""

import json
import subprocess
import sys

from vllm_worker.engine.packages import QUANTIZATION_PLUGINS
from vllm_worker.system import environment
from vllm_worker.vllm_facts.facts import IMAGE_FACTS


def main() -> None:
    variables = environment.read() | {"VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "vllm_worker.engine.describe"]
    facts = json.loads(subprocess.check_output(command, env=variables))
    facts["vllm_version"] = facts["vllm_version"].partition("+")[0]
    for flag in facts["flags"]:
        if flag["name"] in ("quantization", "load_format"):  # the image has these plugins
            flag["choices"] = sorted({*flag["choices"], *QUANTIZATION_PLUGINS})
    text = json.dumps(facts, separators=(",", ":")).replace('{"name":', '\n{"name":')
    IMAGE_FACTS.write_text(text + "\n")


if __name__ == "__main__":
    main()
