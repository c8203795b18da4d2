"""Real models for tests, fetched by the worker's own store, so any mirror that it takes will do."""

import functools
import json
import subprocess
import sys
from pathlib import Path

from tests.harness import MODEL, worker_environment

# Taken at import, before any test points the Hub's variables at a stand-in.
_ENVIRONMENT = worker_environment()


@functools.cache
def model_files(model: str = MODEL) -> dict[str, Path]:
    command = [sys.executable, "-m", "vllm_worker", "fetch", model]
    folders = subprocess.check_output(command, env=_ENVIRONMENT, text=True).splitlines()
    return {path.name: path for f in folders for path in Path(f).iterdir() if path.is_file()}


def linked_model(folder, model=MODEL, without=(), **config):
    """A plain folder of links to the model's files, with changes to its config."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in model_files(model).items():
        link = folder / name
        if name == "config.json":
            link.write_text(json.dumps(json.loads(file.read_text()) | config))
        elif name not in without and not link.exists():
            link.symlink_to(file.resolve())
    return str(folder)
