"""Lists the weight formats that vLLM loads, and checks that a model is complete in one of them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from vllm_worker.codes import Code
from vllm_worker.store.listing import is_safe_name
from vllm_worker.store.needs import Fault, Findings, Needs
from vllm_worker.store.verify.fileset import FileSet
from vllm_worker.store.verify.training_folders import is_run, nested_model, unmerged_shards

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".tensors", ".npz", ".distcp")
TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)[\w.-]*")
# Files that training tools leave beside a model's own, and that vLLM would try to load with them.
NOT_THE_MODEL = re.compile(
    rf"{TRAINING_STATE.pattern}|(adapter_model|value_head|recipe_state|random_states)[\w.-]*"
    r"|adapter_\d+\.pt|pytorch_model_fsdp.*|(model|optim|extra_state)_world_size_.*"
)
_WHOLE = re.compile(r"(pytorch_)?model(\.\w+)?\.(safetensors|bin|pt)")
_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.\w+)")


@dataclass(frozen=True)
class WeightFormat:
    name: str
    pattern: str
    index: str

    def members(self, names: Iterable[str]) -> list[str]:
        return sorted(
            name
            for name in names
            if "/" not in name
            and fnmatchcase(name, self.pattern)
            and (self in _ADAPTER or not NOT_THE_MODEL.fullmatch(name))
        )


_MISTRAL = WeightFormat(
    "mistral", "consolidated*.safetensors", "consolidated.safetensors.index.json"
)
_SAFETENSORS = WeightFormat("safetensors", "*.safetensors", "model.safetensors.index.json")
_BIN = WeightFormat("bin", "*.bin", "pytorch_model.bin.index.json")
_PT = WeightFormat("pt", "*.pt", "")
_ADAPTER = tuple(WeightFormat(s, f"adapter_model.{s}", "") for s in ("safetensors", "bin", "pt"))
_BY_LOAD_FORMAT = {
    "auto": (_MISTRAL, _SAFETENSORS, _BIN, _PT),
    "hf": (_SAFETENSORS, _BIN, _PT),
    "bitsandbytes": (_SAFETENSORS, _BIN, _PT),
    "safetensors": (_SAFETENSORS,),
    "fastsafetensors": (_SAFETENSORS,),
    "instanttensor": (_SAFETENSORS,),
    "runai_streamer": (_SAFETENSORS,),
    "mistral": (_MISTRAL,),
    "npcache": (_BIN,),
    "pt": (_PT,),
}


def is_weight(name: str) -> bool:
    return name.endswith(WEIGHT_SUFFIXES)


def formats_for(needs: Needs) -> tuple[WeightFormat, ...]:
    """Returns the formats in vLLM's order of preference, or () for an unknown loader."""
    return _ADAPTER if needs.role == "adapter" else _BY_LOAD_FORMAT.get(needs.load_format, ())


def offered_formats(names: Iterable[str], needs: Needs) -> dict[WeightFormat, list[str]]:
    """Returns the formats that are among `names`, each with its files."""
    names = set(names)
    offered = {}
    for weight_format in formats_for(needs):
        members = weight_format.members(names)
        if weight_format is _SAFETENSORS:
            # Mistral's repos hold the same weights twice, under one suffix.
            consolidated = _MISTRAL.members(members)
            if _MISTRAL in offered or len(consolidated) < len(members):
                members = [name for name in members if name not in consolidated]
        if members:
            offered[weight_format] = members
    return offered


def indexed_shards(files: FileSet, weight_format: WeightFormat) -> list[str] | None:
    """Returns the files that the format's index names, or None if there is no valid index."""
    weight_map = files.mapping(weight_format.index).get("weight_map")
    try:
        shards = set(weight_map.values()) if isinstance(weight_map, dict) else set()
    except TypeError:
        return None
    valid = shards and all(isinstance(name, str) and is_safe_name(name) for name in shards)
    return sorted(shards) if valid else None


def _numbered_siblings(members: list[str]) -> list[str]:
    """Adds the missing shards of each series, which a name such as "-00002-of-00005" implies."""
    series: dict[tuple[str, int, str, int], set[int]] = {}
    for match in filter(None, map(_SHARD.fullmatch, members)):
        key = (match[1], len(match[2]), match[3], int(match[4]))
        series.setdefault(key, set()).add(int(match[2]))
    names = set(members)
    for (stem, width, tail, count), seen in series.items():
        last = count - 1 if 0 in seen else count
        names.update(f"{stem}{number:0{width}}{tail}" for number in range(1, last + 1))
    return sorted(names)


def _saves(members: list[str]) -> list[list[str]]:
    """Groups the files by save, where a save is one run of `save_pretrained` or the like.

    An incomplete save is included. Saves with the usual file names come first.
    """
    series: dict[str, list[str]] = {}
    for name in sorted(members, key=lambda name: (name.count("."), name)):
        match = _SHARD.fullmatch(name)
        if match:
            series.setdefault(match[1] + match[3], []).append(name)
        elif _WHOLE.fullmatch(name):
            series[name] = [name]
    return [_numbered_siblings(names) for names in series.values()]


def _is_whole(files: FileSet, shards: list[str]) -> bool:
    files.examine(shards)
    return not any(map(files.problem, shards))


def _tensors(files: FileSet, shards: list[str]) -> set[str]:
    return {key for name in shards for key in files.shapes(name)}


def _choose_save(files: FileSet, members: list[str]) -> tuple[list[str], list[Fault]]:
    """Chooses one save from a folder that has several and no index.

    vLLM would load every file, so the tensors of one save would overwrite those of another.
    """
    saves = _saves(members)
    whole = [save for save in saves if _is_whole(files, save)] if len(saves) > 1 else []
    if not whole:
        return _numbered_siblings(members), []
    chosen, own = whole[0], _tensors(files, whole[0])
    rivals = [s for s in saves if s is not chosen and (own & _tensors(files, s) or not own)]
    for rival in rivals:
        # A name such as model.fp16.safetensors marks a variant, and leaves no doubt.
        if rival in whole and rival[0].count(".") == chosen[0].count(".") and own:
            problem = f"and {rival[0]} each begin a whole model, and no index says which is meant"
            return chosen, [
                Fault(chosen[0], problem, Code.WEIGHTS_UNUSABLE, "Remove the older one.")
            ]
    left_out = {name for rival in rivals for name in rival}
    return [name for name in _numbered_siblings(members) if name not in left_out], []


def _is_stale(files: FileSet, indexed: list[str], members: list[str]) -> bool:
    """Whether the index is left from an earlier save, and does not just name shards to fetch."""
    if _is_whole(files, indexed) or all(map(files.source_has, indexed)):
        return False
    return any(not set(save) & set(indexed) and _is_whole(files, save) for save in _saves(members))


def _check_format(
    files: FileSet, weight_format: WeightFormat, members: list[str]
) -> tuple[list[str], list[Fault], bool]:
    """Returns the format's shards, their faults, and whether an index named the shards."""
    faults, shards, why = [], None, ""
    index = weight_format.index
    if index in files.names and index not in files.promised:
        shards = indexed_shards(files, weight_format)
        if not shards:
            faults.append(Fault(index, files.problem(index) or "has no usable weight_map"))
        elif _is_stale(files, shards, members):
            shards = None
        else:
            why = f" (named in {index})"
    if not shards:
        shards, ambiguities = _choose_save(files, members)
        faults += ambiguities
    files.examine(shards)
    for name in shards:
        problem = files.problem(name)
        if problem:
            faults.append(Fault(name, problem + why))
    return shards, faults, bool(why) or index in files.promised


def _hide_strays(files: FileSet, chosen: WeightFormat, findings: Findings) -> None:
    """Keeps out of the view the files that vLLM would load although they are not the model's."""
    loadable = {n for n in files.names if "/" not in n and fnmatchcase(n, chosen.pattern)}
    strays = {n for n in loadable - {*findings.weights} if not TRAINING_STATE.fullmatch(n)}
    strays |= {chosen.index} & files.names
    findings.hidden |= strays
    if strays:
        listed = ", ".join(sorted(strays))
        findings.warnings.append(f"Left out, as no part of {findings.weights[0]}: {listed}.")


def is_ignored(name: str, needs: Needs) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in needs.ignore_patterns)


def _listed_weights(files: FileSet, needs: Needs) -> list[str]:
    if not all(copy.pristine for copy in files.copies):
        return []
    return [name for name in files.sizes or () if not is_ignored(name, needs)]


def check_weights(files: FileSet, needs: Needs, findings: Findings) -> None:
    """Chooses the weight format and files, and adds them and their faults to `findings`."""
    formats = formats_for(needs)
    if not formats:
        findings.warnings.append(f"The weights for LOAD_FORMAT={needs.load_format} are unchecked.")
        findings.used.update(filter(is_weight, files.names))
        first = next(filter(is_weight, files.sizes or ()), None)
        if first and not any(map(is_weight, files.names)):
            findings.faults.append(Fault(first, "is missing"))
        return
    offered = offered_formats(files.names, needs) or {
        f: [] for f in formats if f.index in files.names
    }
    if not offered:
        _report_no_weights(files, needs, findings)
        return
    checked = []
    listed = offered_formats(_listed_weights(files, needs), needs)
    for weight_format, members in offered.items():
        if not files.source_has(weight_format.index):
            # With no index, vLLM loads the files that it finds, and would not notice that one is
            # missing.
            members = sorted({*members, *listed.get(weight_format, ())})
        checked.append((weight_format, *_check_format(files, weight_format, members)))
        # Other .bin or .pt files, such as a projector's, must not replace broken safetensors.
        whole_model = len(checked) == 1 or any("model" in name for name in members)
        if whole_model and not checked[-1][2]:
            chosen, shards, faults, by_index = checked.pop()
            break
    else:
        chosen, shards, faults, by_index = checked.pop(0)
    for rejected, *_ in checked:
        findings.hidden.update(offered[rejected], [rejected.index])
    findings.weight_format, findings.weights = chosen.name, shards
    if not by_index and not faults and shards:
        _hide_strays(files, chosen, findings)
    findings.used.update(shards, {chosen.index} & files.names - findings.hidden)
    findings.faults += faults


def _report_no_weights(files: FileSet, needs: Needs, findings: Findings) -> None:
    patterns = " or ".join(f.pattern for f in formats_for(needs) if f is not _MISTRAL)
    wanted = patterns or _MISTRAL.pattern
    present = sorted(n for n in files.names if is_weight(n) and not TRAINING_STATE.fullmatch(n))
    known_elsewhere = offered_formats(files.sizes or (), needs)
    nested = [name for name in present if "/" in name and not name[0].isdigit()]
    is_training_run = is_run(nested_model(files.names) or "")
    unmerged = None if is_training_run else unmerged_shards(files.names)
    if unmerged:
        findings.faults.append(unmerged)
    elif is_training_run and not known_elsewhere:
        findings.faults.append(Fault(wanted, "is missing: the weights are in folders below"))
    elif needs.load_format == "auto" and nested and not known_elsewhere and not files.expects_more:
        findings.warnings.append(f"The layout of the weights ({nested[0]}) is unknown to us.")
        findings.used.update(present)
    elif present and needs.load_format != "auto" and not known_elsewhere:
        problem = f"is missing: LOAD_FORMAT={needs.load_format} does not read {present[0]}"
        findings.faults.append(Fault(wanted, problem, hint="Unset LOAD_FORMAT."))
    else:
        findings.faults.append(Fault(wanted, "is missing: there are no weights"))
