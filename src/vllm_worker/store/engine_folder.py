"""Builds the folder that the engine reads: links to the checked files, and any repaired files."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_worker.store.audit import sight_files
from vllm_worker.store.download.transfer import disk_error
from vllm_worker.store.inventory import Inventory, Prepared
from vllm_worker.store.reference import COMMIT, Folder
from vllm_worker.store.rewrites import Sighting
from vllm_worker.store.verify.remote_code import CODE_CONFIGS
from vllm_worker.store.verify.weights import is_weight
from vllm_worker.store.view import VIEWS, build_view, claim_view, fingerprint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resolved:
    """A model that is ready for the engine, which reads it at `path`."""

    path: Path
    identity: str
    config: dict[str, Any]
    weight_files: list[Path]
    sightings: list[Sighting]  # the files' state before the engine opened them
    has_chat_template: bool
    needs_mistral_tokenizer: bool
    report: dict[str, Any]


def present(prepared: Prepared, local_dir: Path, stand_ins: Mapping[str, bytes] = {}) -> Resolved:
    """Builds the view. `stand_ins` are placeholders for weights that are still to be fetched."""
    inventory = prepared.inventory
    files, findings = inventory.files, inventory.findings
    links = files.paths(sorted(files.names - findings.hidden))
    for code in prepared.code.values():
        links |= code.files.paths(code.findings.used)
    repairs = _edited_configs(inventory)
    texts = {**repairs, **stand_ins}
    try:
        version = inventory.commit or ""
        is_sampled = isinstance(inventory.reference, Folder) or not COMMIT.fullmatch(version)
        if is_sampled:
            content = findings.used | {n for n in links if is_weight(n) and "/" not in n}
            version = fingerprint({name: links[name] for name in content & links.keys()})
        version += "".join(f"-{str(code.commit)[:8]}" for code in prepared.code.values())
        version += "-built-in" if findings.built_in_instead else ""
        view = local_dir / VIEWS / inventory.needs.role / inventory.reference.name / version
        view = view.with_name(view.name + _variant(repairs, findings.hidden))
        view = _link(inventory, view, links, texts, local_dir if is_sampled else None)
    except OSError as error:
        raise disk_error(str(inventory.reference), 0, {str(error.filename): error}) from error
    sources = {name: holder.label for name, holder in files.holders(links).items()}
    summary = ", ".join(
        f"{count} from {label}" for label, count in Counter(sources.values()).items()
    )
    logger.info(
        "%s %s at %s: files %s", inventory.needs.role, inventory.reference, version[:12], summary
    )
    return Resolved(
        path=view,
        identity=f"{inventory.reference.name}@{version}",
        config=findings.config,
        weight_files=[links[name] for name in findings.weights if name in links],
        sightings=[s for each in (inventory, *prepared.code.values()) for s in sight_files(each)],
        has_chat_template=findings.has_chat_template,
        needs_mistral_tokenizer=findings.needs_mistral_tokenizer,
        report={
            "role": inventory.needs.role,
            "name": str(inventory.reference),
            "revision": inventory.remote.revision if inventory.remote else None,
            "commit": inventory.commit,
            "from_cache": inventory.remote is inventory.reference and not inventory.followed,
            "path": str(view),
            "sources": sources,
        },
    )


def _variant(repairs: Mapping[str, bytes], hidden: set[str]) -> str:
    """Returns a suffix for the view's name that identifies its repairs and hidden files.

    Both depend on the settings, and another worker on this machine may have other settings.
    """
    if not repairs and not hidden:
        return ""
    changes = [{n: hashlib.sha256(text).hexdigest() for n, text in repairs.items()}, sorted(hidden)]
    return "-" + hashlib.sha256(json.dumps(changes, sort_keys=True).encode()).hexdigest()[:12]


def _link(
    inventory: Inventory,
    view: Path,
    links: dict[str, Path],
    texts: dict[str, bytes],
    claim_in: Path | None,
) -> Path:
    """Writes the view and returns its path.

    If it cannot be written, and the model is one folder that needs no changes, returns that folder.
    """
    try:
        if claim_in:
            view = claim_view(claim_in, view, inventory.files.copies[0].folder, inventory.commit)
        build_view(view, links, texts)
    except OSError as error:
        if len(inventory.files.copies) > 1 or texts or inventory.findings.hidden:
            raise
        logger.warning("Cannot write %s (%s); using the files in place.", view, error.strerror)
        return inventory.files.copies[0].folder
    return view


def _edited_configs(inventory: Inventory) -> dict[str, bytes]:
    """Returns the repaired files, with `auto_map` rewritten where that is needed.

    An `auto_map` must not make transformers look for a missing file or download code.
    """
    findings, texts = inventory.findings, dict(inventory.findings.rewritten)
    for name in CODE_CONFIGS if findings.built_in_instead or findings.foreign_code else ():
        content = json.loads(texts[name]) if name in texts else inventory.files.mapping(name)
        if "auto_map" not in content:
            continue
        if name in findings.built_in_instead:
            del content["auto_map"]
        else:
            entries = json.dumps(content["auto_map"])
            for repo in findings.foreign_code:
                entries = entries.replace(f'"{repo}--', '"')
            content["auto_map"] = json.loads(entries)
        texts[name] = json.dumps(content, indent=2).encode()
    return texts
