"""Writes the facts of this Python's vLLM into the package, for installs that have no vLLM.

`make docs` does it for the default release. For the newest, run it with the rehearsal's Python:
`.venv-gpu/0.36.0/bin/python -m builder.image_facts`.
"""

import json
import subprocess
import sys

from vllm_worker.engine.packages import QUANTIZATION_PLUGINS
from vllm_worker.system import environment
from vllm_worker.vllm_facts.facts import image_facts_file
from vllm_worker.vllm_facts.images import DEFAULT_RELEASE, NEWEST_RELEASE, release_of


def main() -> None:
    variables = environment.read() | {"VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "vllm_worker.engine.describe"]
    facts = json.loads(subprocess.check_output(command, env=variables))
    facts["vllm_version"] = facts["vllm_version"].partition("+")[0]
    release = release_of(facts["vllm_version"])
    if release not in (DEFAULT_RELEASE, NEWEST_RELEASE):
        sys.exit(f"vLLM {release} is neither the default nor the newest of vllm_facts/images.py.")
    for flag in facts["flags"]:
        if flag["name"] in ("quantization", "load_format"):  # the image has these plugins
            flag["choices"] = sorted({*flag["choices"], *QUANTIZATION_PLUGINS})
    text = json.dumps(facts, separators=(",", ":")).replace('{"name":', '\n{"name":')
    image_facts_file(release).write_text(text + "\n")


if __name__ == "__main__":
    main()
