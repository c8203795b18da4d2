"""Checks that the Python files which the engine would import from a model are present."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping

from vllm_worker.codes import Code
from vllm_worker.store.listing import is_safe_name
from vllm_worker.store.needs import Fault, Findings, Needs
from vllm_worker.store.verify.fileset import FileSet
from vllm_worker.system.disk import read_text

PROCESSOR_CONFIGS = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
CODE_CONFIGS = ("config.json", "tokenizer_config.json", *PROCESSOR_CONFIGS)
# transformers finds imports by pattern too, and fails on a missing one even inside a `try`.
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from[ \t]+\.(\w[\w.]*)[ \t]+import\b", re.MULTILINE)


def auto_map(content: Mapping[str, object]) -> dict[str, str]:
    """Returns a config's `auto_map` as {auto class: "[repo--]module.Class"}.

    If it names both a slow and a fast tokenizer, the fast one is returned, since that one is used.
    """
    entries = content.get("auto_map")
    if isinstance(entries, list):
        entries = {"AutoTokenizer": entries}
    found = {}
    for key, value in entries.items() if isinstance(entries, dict) else ():
        for target in value if isinstance(value, list) else [value]:
            if isinstance(target, str) and "." in target:
                found[key] = target
    return found


def architectures(config: Mapping[str, object]) -> list[str]:
    names = config.get("architectures")
    return [str(name) for name in names] if isinstance(names, list) else []


def module_faults(
    files: FileSet, modules: Iterable[str], named_by: str, used: set[str]
) -> list[Fault]:
    """Checks the modules and all that they import relatively, and adds them to `used`."""
    faults, pending = [], [(name, named_by) for name in sorted(modules)]
    seen = set()
    for name, why in pending:
        package = name.removesuffix(".py") + "/__init__.py"
        name = package if name not in files.names and package in files.names else name
        if name in seen:
            continue
        seen.add(name)
        problem = files.problem(name)
        if problem:
            faults.append(Fault(name, f"{problem} ({why})"))
            continue
        path = files.path(name)
        if path:
            used.add(name)
            for module in _RELATIVE_IMPORT.findall(read_text(path) or ""):
                imported = posixpath.join(posixpath.dirname(name), module.replace(".", "/"))
                pending.append((f"{imported}.py", f"imported by {name}"))
    return faults


def _targets_in_use(
    files: FileSet, needs: Needs, config: Mapping[str, object]
) -> Iterator[tuple[str, str]]:
    """Yields the config's name and the `auto_map` target for each class that will be imported."""
    if needs.config:
        native = not needs.transformers_backend and (
            not needs.architectures or needs.architectures.intersection(architectures(config))
        )
        for key, target in auto_map(config).items():
            # vLLM has its own implementation of a native architecture, and never imports this one.
            if key == "AutoConfig" or (key.startswith("AutoModel") and not native):
                yield "config.json", target
    for name in CODE_CONFIGS[1:]:
        if needs.processor if name in PROCESSOR_CONFIGS else needs.tokenizer:
            yield from ((name, target) for target in auto_map(files.mapping(name)).values())


def check_remote_code(files: FileSet, needs: Needs, findings: Findings) -> None:
    config = {**findings.config, **needs.hf_overrides}
    known_type = str(config.get("model_type")) in needs.model_types
    if not needs.trust_remote_code:
        target = auto_map(config).get("AutoConfig") if needs.config else None
        if not target or known_type or not needs.model_types or findings.weight_format == "mistral":
            return
        findings.faults.append(
            Fault(
                "config.json",
                f"can only be read by the model's own Python code ({target}), which is not trusted",
                code=Code.REMOTE_CODE_NOT_TRUSTED,
                hint="If you trust the model's publisher, set TRUST_REMOTE_CODE=true.",
            )
        )
        # The check goes on, so that the owner learns now what else trusting it would need.
    built_in = known_type and bool(needs.architectures.intersection(architectures(config)))
    wanted: dict[str, set[str]] = {}
    for config_name, target in _targets_in_use(files, needs, config):
        repo, _, local = target.rpartition("--")
        repo = repo or needs.code_repo or ""
        module = local.rpartition(".")[0].replace(".", "/") + ".py"
        if not is_safe_name(module):
            findings.warnings.append(f"{config_name} names code that we cannot check: {target!r}.")
        elif repo:
            findings.foreign_code.setdefault(repo, set()).add(module)
        else:
            wanted.setdefault(config_name, set()).add(module)
    for config_name, modules in wanted.items():
        why = f"{config_name} names it under auto_map"
        faults = module_faults(files, modules, why, findings.used)
        has_stand_in = config_name != "tokenizer_config.json" or "tokenizer.json" in files.names
        if faults and built_in and has_stand_in:
            findings.built_in_instead.add(config_name)
            fallback = "Starting on the code built into transformers and vLLM instead."
            faults = [Fault(fault.name, fault.problem, fallback=fallback) for fault in faults]
        findings.faults += faults
