"""Chooses which of a source's files to fetch: all that may be needed, in one weight format."""

import posixpath
import re
from collections.abc import Iterable

from vllm_worker.store.listing import Listing, RemoteFile
from vllm_worker.store.needs import Needs
from vllm_worker.store.verify.fileset import FileSet
from vllm_worker.store.verify.training_folders import is_run, nested_model
from vllm_worker.store.verify.weights import (
    TRAINING_STATE,
    formats_for,
    indexed_shards,
    is_ignored,
    is_weight,
    offered_formats,
)

# These patterns list what to leave out. Everything else is fetched, because a model's own code may
# open any file in its folder.
_OTHER_RUNTIMES = re.compile(
    r"\.(onnx(_data\w*|\.data)?|gguf|ggml|h5|msgpack|ot|tflite|mlmodel|nemo|engine|llamafile)$"
    r"|(^|/)(onnx|openvino|coreml|original|metal|runs|checkpoint-\d+|global_step\d+)/"
    r"|(^|/)openvino_|\.(zip|tar|gz|tgz|parquet|arrow)$"
)
_FOR_PEOPLE = re.compile(r"\.(md|pdf|png|jpe?g|gif|svg|webp|mp4|mp3|wav|ipynb)$", re.IGNORECASE)
_WHOLE_MODEL = re.compile(r"(model|pytorch_model|consolidated|adapter_model)\b.*")
# Subfolders with these names hold a part of the model, and not another copy of it.
_COMPONENT = re.compile(
    r"^\d+_|adapter|lora|tokenizer|coder|vision|visual|audio|speech|codec|projector|head|mtp",
    re.IGNORECASE,
)
_LARGEST_EXTRA_HEAD = 512 * 2**20
_SMALL = 64 * 2**20


def is_bulk(file: RemoteFile) -> bool:
    """Whether the file is weights or otherwise large. Such files are fetched last."""
    return is_weight(file.name) or (file.size > _SMALL and not file.name.endswith(".json"))


def only_gguf(names: Iterable[str]) -> bool:
    names = list(names)
    return any(name.lower().endswith(".gguf") for name in names) and not any(map(is_weight, names))


def select_files(
    listing: Listing,
    needs: Needs,
    *,
    prefer: Iterable[str | None] = (),
    extra_suffixes: tuple[str, ...] = (),
) -> list[RemoteFile]:
    """Returns the files to fetch, judging by their names and sizes.

    `prefer` names the weight formats to choose if the source has several. `extra_suffixes` adds
    files that are normally left out as documentation, such as ".md".
    """
    usable = {
        name: file
        for name, file in listing.files.items()
        if not _OTHER_RUNTIMES.search(name)
        and not any(part.startswith(".") for part in name.split("/"))
        and not (is_weight(name) and TRAINING_STATE.fullmatch(posixpath.basename(name)))
        and (not _FOR_PEOPLE.search(name) or name.endswith(extra_suffixes))
    }
    if needs.role == "code":
        return [file for name, file in usable.items() if name.endswith(".py")]
    if offered_formats(usable, needs) or (
        needs.role != "adapter" and is_run(nested_model(usable) or "")
    ):
        copies = tuple(_other_copies(usable))
        usable = {name: file for name, file in usable.items() if not name.startswith(copies)}
    chosen = {name for name in usable if not is_weight(name) and not _is_index(name)}
    if needs.weights:
        wanted = {name: file for name, file in usable.items() if not is_ignored(name, needs)}
        chosen |= _weights(wanted, needs, set(prefer))
    else:
        chosen = {name for name in chosen if not is_bulk(usable[name])}
    return [usable[name] for name in sorted(chosen)]


def follow_index(
    chosen: list[RemoteFile], listing: Listing, on_disk: FileSet, needs: Needs
) -> list[RemoteFile]:
    """Corrects the choice of shards by the weight index, once that is on disk."""
    names = {file.name for file in chosen}
    for weight_format in formats_for(needs):
        if weight_format.index not in names:
            continue
        shards = listing.files.keys() & (indexed_shards(on_disk, weight_format) or ())
        # An index that names none of the source's files is left over from an earlier save.
        if shards:
            names -= {name for name in weight_format.members(names) if _WHOLE_MODEL.match(name)}
            names |= shards
    return [listing.files[name] for name in sorted(names)]


def _other_copies(names: Iterable[str]) -> set[str]:
    """Returns the subfolders with checkpoints or variants, whose weights vLLM does not read."""
    return {
        f"{folder}/"
        for folder, base in map(posixpath.split, filter(is_weight, names))
        if folder and _WHOLE_MODEL.match(base) and not _COMPONENT.search(folder)
        if not base.startswith("adapter_") or "checkpoint" in folder
    }


def _is_index(name: str) -> bool:
    return name.endswith(".index.json")


def _weights(files: dict[str, RemoteFile], needs: Needs, prefer: set[str | None]) -> set[str]:
    everything = {name for name in files if is_weight(name) or _is_index(name)}
    if not formats_for(needs):
        return everything
    chosen: set[str] = set()
    offered = offered_formats(files, needs)
    if offered:
        main = next((f for f in offered if f.name in prefer), next(iter(offered)))
        chosen.update(offered[main], {main.index} & everything)
    for name in everything:
        folder, base = posixpath.split(name)
        if not folder:
            # Some models keep a small extra head, such as sparse_linear.pt, beside the weights.
            small = files[name].size <= _LARGEST_EXTRA_HEAD
            if (
                offered
                and small
                and name.endswith((".pt", ".pth"))
                and not _WHOLE_MODEL.match(base)
            ):
                chosen.add(name)
        elif ".safetensors" in base or not any(
            other.endswith(".safetensors") and posixpath.dirname(other) == folder
            for other in everything
        ):
            chosen.add(name)
    return chosen
