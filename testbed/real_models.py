"""Real models for tests, fetched by the worker's own store, so any mirror that it takes will do."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from testbed.harness import MODEL, worker_environment

# Taken at import, before any test points the Hub's variables at a stand-in.
_ENVIRONMENT = worker_environment(BASE_PATH=None)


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


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="models-")


def random_weights(config: dict, seed: int = 0) -> dict:
    """Those of a Llama with this config, as arrays."""
    import numpy

    width, inner = config["hidden_size"], config["intermediate_size"]
    narrow = width // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    for number in range(config["num_hidden_layers"]):
        layer = {
            **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,)),
            **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (width, width)),
            **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (narrow, width)),
            **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, width)),
            "mlp.down_proj": (width, inner),
        }
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = shapes["model.embed_tokens"]
    random = numpy.random.default_rng(seed)
    return {
        f"{name}.weight": (len(shape) == 1) + 0.05 * random.standard_normal(shape, numpy.float32)
        for name, shape in shapes.items()
    }


def write_small_model(folder: Path, *, shards: int = 1, stored: str = "float32", **changes) -> str:
    """A one-layer Llama of random weights, with the real model's tokenizer. It starts sooner."""
    from safetensors.numpy import save_file

    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "torch_dtype": "float32"}
    linked_model(folder, without=["model.safetensors"], **sizes | changes)
    weights = random_weights(json.loads((folder / "config.json").read_text()))
    weights = {name: array.astype(stored, copy=False) for name, array in weights.items()}
    if shards == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return str(folder)
    homes = {
        name: f"model-{place * shards // len(weights) + 1:05}-of-{shards:05}.safetensors"
        for place, name in enumerate(weights)
    }
    for shard in set(homes.values()):
        part = {name: weights[name] for name in weights if homes[name] == shard}
        save_file(part, folder / shard, {"format": "pt"})
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return str(folder)


@functools.cache
def small_model() -> str:
    """One such folder, for every test that changes nothing in it."""
    return write_small_model(Path(_scratch().name, "small"))


def write_adapter(
    folder: Path,
    seed: int = 0,
    *,
    rank: int = 8,
    width: int = 128,
    module: str = "model.layers.0.self_attn.o_proj",
    **config,
) -> dict[str, Path]:
    """A random adapter for the small model, strong enough to change its logprobs."""
    import numpy
    from safetensors.numpy import save_file

    draw = numpy.random.default_rng(seed).standard_normal
    weights = {"A": draw((rank, width), numpy.float32), "B": draw((width, rank), numpy.float32)}
    folder.mkdir(parents=True, exist_ok=True)
    named = {f"base_model.model.{module}.lora_{side}.weight": w / 5 for side, w in weights.items()}
    save_file(named, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    return {path.name: path for path in folder.iterdir()}
