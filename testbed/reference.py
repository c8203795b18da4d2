"""Models and adapters as transformers and PEFT save them, and the results that those two give.

Nothing here is downloaded, so it also runs on a GPU machine that has no network. The libraries are
imported where they are used, because that takes too long to do while tests are collected.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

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
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = [*_MARKS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_MARKS)
    marks = dict(zip(("pad_token", "bos_token", "eos_token"), _MARKS, strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=_TEMPLATE, unk_token=_MARKS[0], **marks
    )


def _randomise(parameters, std: Callable[[int], float], dtype: str) -> None:
    """The usual first values are too tame: biases of 0 and norms of 1 hide a lost tensor.

    `std` gives a matrix's standard deviation from its number of inputs.
    """
    import torch

    with torch.no_grad():
        for parameter in parameters:
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
            else:
                parameter.normal_(std=std(parameter.shape[-1]))
            parameter.copy_(parameter.to(getattr(torch, dtype)))


def write_model(
    folder: Path, model_type: str, dtype: str, *, sharded: bool = False, **fields: object
) -> Path:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    _randomise(model.parameters(), lambda inputs: inputs**-0.5, dtype)
    model.to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="1MB" if sharded else "1GB")
    _byte_tokenizer().save_pretrained(folder)
    return folder


def load_model(folder: Path | str, **changes: object):
    """In float32 on the CPU. `changes` edit the config."""
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **changes
    ).eval()


def peft_adapter(
    model,
    folder: Path,
    *,
    seed: int = 0,
    dtype: str = "float32",
    std: Callable[[int], float] = lambda inputs: 0.1,
    **options: object,
):
    """Saves a random adapter of a transformers model, and returns that model with it applied."""
    import peft
    import torch

    torch.manual_seed(seed)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 8} | options))
    _randomise((p for name, p in adapted.named_parameters() if ".lora_" in name), std, dtype)
    adapted.save_pretrained(folder)
    return adapted.eval()


def edit_tensors(folder: Path, edit: Callable[[dict], dict]) -> Path:
    """Rewrites the tensors of the adapter in this folder."""
    from safetensors.torch import load, save_file

    path = folder / "adapter_model.safetensors"
    tensors = edit(load(path.read_bytes()))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return folder


def all_logprobs(model, tokens: Sequence[int]):
    """Row `n` is for the token that follows the first `n + 1`."""
    import torch

    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)


def prompt_logprobs(model, tokens: Sequence[int]) -> list[float]:
    """The logprob of each token but the first."""
    scores = all_logprobs(model, tokens)
    return [float(scores[place, token]) for place, token in enumerate(tokens[1:])]


def greedy_answer(folder: Path | str, prompt: str | list[dict[str, str]], max_tokens: int) -> dict:
    """The `text` and `usage` of the answer to a prompt or a chat."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt, return_tensors="pt")
    length = inputs.input_ids.shape[1]
    tokens = load_model(folder).generate(**inputs, do_sample=False, max_new_tokens=max_tokens)
    new = tokens[0, length:]
    usage = {"input": length, "output": len(new)}
    return {"text": tokenizer.decode(new, skip_special_tokens=True), "usage": usage}


class Reference:
    """Computes in float32 on the CPU, whatever the worker runs on. `changes` edit the config."""

    def __init__(self, folder: Path, adapters: Mapping[str, Path] = {}, **changes: object) -> None:
        import peft

        self._tokenizer = _byte_tokenizer()
        self._models = {None: load_model(folder, **changes)}
        for name, path in adapters.items():
            self._models[name] = peft.PeftModel.from_pretrained(load_model(folder, **changes), path)

    def prompt(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        return self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )

    def logprobs(self, tokens: Sequence[int], adapter: str | None = None):
        return all_logprobs(self._models[adapter], tokens)
