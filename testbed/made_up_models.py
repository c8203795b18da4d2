"""Small made-up models, and the ways they lie on disk."""

import json
import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

REPO = "acme/Tiny"
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
Files = dict[str, bytes]


def as_json(content: Any = None, **fields: Any) -> bytes:
    return json.dumps(fields if content is None else content).encode()


def safetensors(seed: object = 0, size: int = 4096) -> bytes:
    header = as_json(weight={"dtype": "U8", "shape": [size], "data_offsets": [0, size]})
    return len(header).to_bytes(8, "little") + header + random.Random(str(seed)).randbytes(size)


def config(**fields: Any) -> bytes:
    return as_json({"model_type": "llama", "architectures": ["LlamaForCausalLM"], **fields})


def tiny_model(seed: int = 0, shard_size: int = 4096) -> Files:
    return {
        "config.json": config(),
        "generation_config.json": as_json(eos_token_id=2),
        "tokenizer.json": as_json(model={"vocab": {"a": 0}}),
        "tokenizer_config.json": as_json(chat_template="{{ messages }}"),
        INDEX: as_json(weight_map=dict(enumerate(SHARDS))),
        **{name: safetensors((seed, name), shard_size) for name in SHARDS},
    }


def custom_model() -> Files:
    """Only its own code can read this one's config."""
    auto_map = {"AutoConfig": "configuration_odd.Odd", "AutoModel": "modeling_odd.OddModel"}
    return tiny_model() | {
        "config.json": config(model_type="odd", auto_map=auto_map),
        "configuration_odd.py": b"from .helper import Base\nclass Odd(Base): ...\n",
        "helper.py": b"class Base: ...\n",
        "modeling_odd.py": b"class OddModel: ...\n",
    }


def without(files: Files, *names: str) -> Files:
    return {name: content for name, content in files.items() if name not in names}


def write(folder: Path, files: Mapping[str, bytes]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read(folder: Path | str) -> Files:
    paths = {str(path.relative_to(folder)): path for path in Path(folder).rglob("*")}
    return {n: path.read_bytes() for n, path in paths.items() if path.is_file() and n[0] != "."}


def cache(
    root: Path, commit: str, files: Files, ref: str | None = "main", repo: str = REPO
) -> Path:
    """A snapshot as the platform leaves it: plain files and no blobs."""
    folder = root / f"models--{repo.replace('/', '--')}"
    if ref:
        write(folder / "refs", {ref: commit.encode()})
    return write(folder / "snapshots" / commit, files)


def tensors(shapes: Mapping[str, list[int]]) -> bytes:
    """A safetensors file of zeros."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "U8",
            "shape": shape,
            "data_offsets": [end, end + math.prod(shape)],
        }
        end += math.prod(shape)
    return len(text := as_json(header)).to_bytes(8, "little") + text + bytes(end)
