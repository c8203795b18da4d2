"""Loads tiny random models with vLLM's own loader and our guard, with no engine around them.

python -m testbed.loading llama mixtral:experts.1.w3 llama+awq:scales

A case is a model type, then optionally `+awq` and, after a colon, a pattern for tensors to leave
out. The last line printed is JSON: for each case, the loader's error or null.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from testbed.awq import quantise
from vllm_worker.engine.hooks.loaders import register_loaders

_SIZES = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128),
    **dict.fromkeys(("shared_expert_intermediate_size", "ffn_dim", "word_embed_proj_dim"), 128),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_hidden_layers"), 2),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("first_k_dense_replace", "n_group", "topk_group", "pad_token_id"), 1),
    "num_experts_per_tok": 2,
    "vocab_size": 250,  # which vLLM pads
}
_CHANGES = {"tied": {"tie_word_embeddings": True}, "untied": {"tie_word_embeddings": False}}


def write_case(case: str, folder: Path) -> list[str]:
    """Returns the case's options."""
    name, _, left_out = case.partition(":")
    model_type, *options = name.split("+")
    usual = AutoConfig.for_model(model_type)
    fields = {key: size for key, size in _SIZES.items() if hasattr(usual, key)}
    if "head_dim" in vars(usual) and not hasattr(usual, "kv_lora_rank"):
        fields["head_dim"] = 64
    for option in options:
        fields |= _CHANGES.get(option, {})
    config = AutoConfig.for_model(model_type, **fields)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    if "awq" in options:
        quantise(folder)
    if left_out:
        tensors = load_file(folder / "model.safetensors")
        kept = {key: tensors[key].clone() for key in tensors if not re.search(left_out, key)}
        assert len(kept) < len(tensors), f"{case} leaves nothing out"
        save_file(kept, folder / "model.safetensors")
    return options


def load(folder: Path, options: list[str]) -> None:
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model

    config = EngineArgs(
        model=str(folder),
        dtype="bfloat16",
        enforce_eager=True,
        skip_tokenizer_init=True,
        max_model_len=128,
        load_format="dummy" if "dummy" in options else "auto",
        runner="pooling" if {"embed", "classify"} & set(options) else "auto",
        convert=next((name for name in ("embed", "classify") if name in options), "auto"),
        model_impl="transformers" if "transformers" in options else "auto",
    ).create_engine_config()
    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            meeting = f"file://{folder.parent}/meeting"
            distributed.init_distributed_environment(1, 0, meeting, 0, "gloo")
        distributed.destroy_model_parallel()  # a model of experts has one group more
        distributed.initialize_model_parallel()
        get_model(vllm_config=config)


def main(cases: list[str]) -> None:
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # an interpreter for each is slow
    register_loaders()
    verdicts: dict[str, str | None] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for number, case in enumerate(cases):
            folder = Path(scratch, str(number))
            try:
                load(folder, write_case(case, folder))
                verdicts[case] = None
            except Exception as error:
                verdicts[case] = f"{type(error).__name__}: {error}"
            print(f"verdict on {case}: {verdicts[case]}", file=sys.stderr)
    print(json.dumps(verdicts))


if __name__ == "__main__":
    main(sys.argv[1:])
