"""What the worker must know about the installed vLLM, without the cost of importing it.

A child process asks vLLM once (`engine/describe.py`), and the answer is kept on disk.
`python -m vllm_worker.vllm_facts.facts` does that ahead of time.
"""

import contextlib
import hashlib
import importlib.util
import json
import logging
import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.system import environment
from vllm_worker.system.child_process import ModuleFailed, ModuleInterrupted, run_module
from vllm_worker.system.disk import looks_writable
from vllm_worker.system.local_disk import default_local_cache_dir, temporary_cache_dir
from vllm_worker.vllm_facts.images import DEFAULT_RELEASE

logger = logging.getLogger(__name__)

FORMAT = 1
_DESCRIBE_TIMEOUT = 600

Kind = Literal["bool", "int", "float", "str", "json", "json_or_str"]


@dataclass(frozen=True)
class Flag:
    """One option of vLLM's parser."""

    name: str
    kind: Kind
    options: tuple[str, ...] = ()  # every spelling; the first is the usual one
    negations: tuple[str, ...] = ()  # the spellings that turn a switch off
    default: Any = None  # None where vLLM decides later
    words: Literal["one", "many", "repeated"] = "one"  # `--x a`, `--x a b`, `--x a --x b`
    choices: tuple[str, ...] = ()
    open_choices: bool = False  # other values may be valid too, through plugins
    minimum: float | None = None
    above: float | None = None
    maximum: float | None = None
    below: float | None = None
    keys: tuple[str, ...] = ()  # the keys of a JSON object, where they are fixed
    frontend: bool = False  # read by the API server alone, and not by the engine


@dataclass(frozen=True)
class Facts:
    vllm_version: str
    flags: Mapping[str, Flag]
    sampling_params: frozenset[str]
    request_fields: Mapping[str, Mapping[str, frozenset[str]]]  # route -> field -> JSON types
    architectures: frozenset[str]  # built into vLLM
    model_types: frozenset[str]  # whose config classes are built into transformers or vLLM
    variables: frozenset[str] = frozenset()  # those that vLLM reads by itself
    chat_templates: frozenset[str] = frozenset()  # file names that vLLM ships
    stored_quantizations: frozenset[str] = frozenset()  # each quant_method that it reads
    universal_quantizations: frozenset[str] = frozenset()  # its methods that try any checkpoint


def load_facts() -> Facts:
    name = f"facts-{FORMAT}-{_installation_key()}.json"
    variables = environment.read()
    folders = _folders(variables)
    for folder in folders:
        try:
            return parse_facts((folder / name).read_text("utf-8"))
        except (OSError, ValueError, KeyError, TypeError):
            continue  # absent or damaged: it can be made again
    text = _describe(variables)
    for folder in folders:
        if _publish(folder / name, text):
            break
    return parse_facts(text)


def image_facts(release: str = DEFAULT_RELEASE) -> Facts:
    """The facts of the vLLM in an image, for a machine that need not have vLLM."""
    return parse_facts(image_facts_file(release).read_text("utf-8"))


def image_facts_file(release: str) -> Path:
    """The package has the default release's facts. The newest release's stand for all others."""
    name = "image_facts.json" if release == DEFAULT_RELEASE else "newest_image_facts.json"
    return Path(__file__).with_name(name)


def facts_with_or_without_vllm() -> Facts:
    return load_facts() if importlib.util.find_spec("vllm") else image_facts()


def parse_facts(text: str) -> Facts:
    data = json.loads(text)
    if data["format"] != FORMAT:
        raise ValueError(f"facts format {data['format']} is not {FORMAT}")
    flags = {}
    for flag in data["flags"]:
        tuples = {key: tuple(flag[key]) for key in ("options", "negations", "choices", "keys")}
        flags[flag["name"]] = Flag(**{**flag, **tuples})
    return Facts(
        vllm_version=data["vllm_version"],
        flags=flags,
        sampling_params=frozenset(data["sampling_params"]),
        request_fields={
            route: {field: frozenset(types) for field, types in fields.items()}
            for route, fields in data["request_fields"].items()
        },
        architectures=frozenset(data["architectures"]),
        model_types=frozenset(data["model_types"]),
        variables=frozenset(data["variables"]),
        chat_templates=frozenset(data["chat_templates"]),
        stored_quantizations=frozenset(data["stored_quantizations"]),
        universal_quantizations=frozenset(data["universal_quantizations"]),
    )


def _folders(variables: Mapping[str, str]) -> list[Path]:
    """The settings cannot be read without the facts, so this reads its one variable itself."""
    given = os.path.expanduser(variables.get("LOCAL_CACHE_DIR", "").strip(" \t\r\n'\""))
    folders = [Path(sys.prefix, "share", "vllm-worker")]
    with contextlib.suppress(FileNotFoundError):
        folders.append(Path(given) if os.path.isabs(given) else default_local_cache_dir(variables))
        if not looks_writable(folders[-1]):
            folders.append(temporary_cache_dir())
    return folders


def _installed(package: str) -> list[str]:
    """Names and versions of a package and its plugins; importlib.metadata is slow to load."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise WorkerError(
            Code.VLLM_UNSUPPORTED,
            f"{package} is not installed in {sys.prefix}.",
            "Run `vllm-worker install`, or use the worker's image.",
            Blame.DEPLOYMENT,
        )
    origin = Path(spec.origin)
    records = sorted(
        entry.removesuffix(".dist-info")
        for entry in os.listdir(origin.parent.parent)
        if entry.startswith(package) and entry.endswith(".dist-info") and "worker" not in entry
    )
    # A source checkout has no record beside it.
    return records or [f"{origin}@{origin.stat().st_mtime}"]


def _installation_key() -> str:
    digest = hashlib.sha256(" ".join(_installed("vllm") + _installed("transformers")).encode())
    for name in ("describe.py", "request_fields.py"):
        digest.update((Path(__file__).parents[1] / "engine" / name).read_bytes())
    return digest.hexdigest()[:16]


def _describe(variables: Mapping[str, str]) -> str:
    logger.info("reading the options of the installed vLLM; this happens once")
    # The answer must depend on neither this deployment's variables nor this host's devices.
    environ = {name: value for name, value in variables.items() if not name.startswith("VLLM_")}
    environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
    environ["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"  # or its import starts two more interpreters
    try:
        module = "vllm_worker.engine.describe"
        return run_module(module, variables=environ, timeout=_DESCRIBE_TIMEOUT).decode()
    except ModuleInterrupted as how:
        raise WorkerError(
            Code.VLLM_IMPORT_INTERRUPTED,
            f"Importing vLLM to read its options {how}.",
            "Check this host's free memory and disk speed, then start the worker again.",
            Blame.HOST,
        ) from None
    except ModuleFailed as cause:
        raise WorkerError(
            Code.VLLM_UNSUPPORTED,
            f"The installed vLLM ({', '.join(_installed('vllm'))}) could not be loaded: {cause}",
            "Install the vLLM version in builder/requirements-gpu.txt. "
            "`python -m vllm_worker.engine.describe` shows the whole error.",
            Blame.DEPLOYMENT,
        ) from None


def _publish(path: Path, text: str) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(text, "utf-8")
            draft.replace(path)
    except OSError:
        return False
    return True


if __name__ == "__main__":
    try:
        facts = load_facts()
    except WorkerError as failure:
        sys.exit(str(failure))
    print(f"vLLM {facts.vllm_version}: {len(facts.flags)} flags")
