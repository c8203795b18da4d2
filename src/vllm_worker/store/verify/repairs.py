"""Repairs faults whose fix is unambiguous. Repairs go into the view, never the user's files."""

import contextlib
import json
import re

from vllm_worker.store.needs import Findings
from vllm_worker.store.verify.fileset import FileSet
from vllm_worker.system.text import decode_text

_LARGEST_PARSED_BYTES = 1_000_000
# Distributed training wraps a model in a subclass, and that subclass's name gets saved in the
# config.
_WRAPPER = re.compile(r"^(FSDP2?|DDP)(?=[A-Z])")


def repair_texts(files: FileSet, findings: Findings) -> None:
    """Rewrites files as strict JSON and plain UTF-8, which is all that transformers can read."""
    for name in sorted(findings.used - findings.rewritten.keys()):
        path = files.path(name) if name.endswith((".json", ".jinja")) else None
        if not path:
            continue
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            data = file.read(_LARGEST_PARSED_BYTES)
            if json.detect_encoding(data) != "utf-8":
                problem = "is not in plain UTF-8"
            elif name.endswith(".json") and not file.read(1) and not _is_strict(data):
                problem = "has a trailing comma or a comment"
            else:
                continue
            is_json = name.endswith(".json")
            text = json.dumps(files.json(name)) if is_json else decode_text(path.read_bytes())
            findings.rewritten[name] = text.encode()
            findings.warnings.append(f"{name} {problem}; the engine gets a corrected copy.")


def _is_strict(data: bytes) -> bool:
    try:
        json.loads(data)
    except ValueError:
        return False
    return True


def repair_config(findings: Findings, key: str, value: object, why: str) -> None:
    findings.warnings.append(
        f"config.json has {key} {findings.config.get(key)}, {why}; the engine gets {value}."
    )
    findings.config = {**findings.config, key: value}
    findings.rewritten["config.json"] = json.dumps(findings.config, indent=2).encode()


def repair_architecture(findings: Findings) -> None:
    names = findings.config.get("architectures")
    if isinstance(names, list) and any(_WRAPPER.match(str(name)) for name in names):
        bare = [_WRAPPER.sub("", str(name)) for name in names]
        repair_config(findings, "architectures", bare, "which names a training wrapper")
