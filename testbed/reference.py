"""Small random models as transformers and PEFT save them, and the logprobs that those two give.

Nothing here is downloaded, so it also runs on a GPU machine that has no network.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_MARKS = ["<|pad|>", "<|start|>", "<|end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SIZES = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def _byte_tokenizer():
    words = [*_MARKS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_MARKS)
    marks = dict(zip(("pad_token", "bos_token", "eos_token"), _MARKS, strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=_TEMPLATE, unk_token=_MARKS[0], **marks
    )


@torch.no_grad()
def _randomise(parameters: Mapping[str, torch.Tensor], gain: float, dtype: torch.dtype) -> None:
    """The usual first values are too tame: biases of 0 and norms of 1 hide a lost tensor."""
    for parameter in parameters.values():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
        else:
            parameter.normal_(std=gain / parameter.shape[-1] ** 0.5)
        parameter.copy_(parameter.to(dtype))


def write_model(
    folder: Path, model_type: str, dtype: str, *, sharded: bool = False, **fields: object
) -> Path:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    _randomise(dict(model.named_parameters()), 1.0, getattr(torch, dtype))
    model.to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="1MB" if sharded else "1GB")
    _byte_tokenizer().save_pretrained(folder)
    return folder


def write_adapter(folder: Path, base: Path, dtype: str, seed: int, **options: object) -> Path:
    torch.manual_seed(seed)
    model = peft.get_peft_model(_load(base), peft.LoraConfig(task_type="CAUSAL_LM", **options))
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    _randomise(trained, 0.5, getattr(torch, dtype))
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def _load(folder: Path, **changes: object):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **changes
    ).eval()


class Reference:
    """Computes in float32 on the CPU, whatever the worker runs on. `changes` edit the config."""

    def __init__(self, folder: Path, adapters: Mapping[str, Path] = {}, **changes: object) -> None:
        self._tokenizer = _byte_tokenizer()
        self._models = {None: _load(folder, **changes)}
        for name, path in adapters.items():
            self._models[name] = peft.PeftModel.from_pretrained(_load(folder, **changes), path)

    def prompt(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        return self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )

    @torch.no_grad()
    def logprobs(self, tokens: Sequence[int], adapter: str | None = None) -> torch.Tensor:
        """Row `n` is for the token that follows the first `n + 1`."""
        return self._models[adapter](torch.tensor([tokens])).logits[0].log_softmax(-1)
