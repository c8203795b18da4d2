"""A tokenizer folder for any chat template, with that template's marks as tokens of their own."""

import json
import re
from pathlib import Path

from testbed.real_models import linked_model, model_files

_MARK = re.compile(
    r"<[|\uff5c][^<>\s]{1,40}>|<[^<>\s]{1,40}\|>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:[\w:]*(?:tool_calls?|think|arg_key|arg_value)|(?:start|end)_\w+|escape)>"
)


def write_tokenizer(folder: Path, template: str) -> str:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model_files()["tokenizer.json"]))
    # Llama's tokenizers have a mark for calls that its templates need not use.
    llamas = ["<|python_tag|>"] if "header_" in template else []
    tokenizer.add_tokens(sorted({*_MARK.findall(template), *llamas}))
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    config |= {"eos_token": "<|im_end|>", "bos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text('{"model_type": "llama"}')
    return str(folder)


def template_with_tools() -> str:
    """The test model's own lists no tools. This one differs from it only in that."""
    own = json.loads(model_files()["tokenizer_config.json"].read_text())["chat_template"]
    listing = "<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n"
    return "{% if tools %}" + listing + "{% endif %}" + own


def edit_json(file: Path, **changes) -> None:
    """The file may be a link into the model cache, which must stay as it is."""
    content = json.loads(file.read_text()) | changes
    file.unlink()
    file.write_text(json.dumps(content))


# ChatML that skips the roles it does not know, opens no turn for the model, and lists no tools.
CARELESS_TEMPLATE = (
    "{% for m in messages %}{% if m.role in ['system', 'user', 'assistant'] %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
)
PREAMBLE = "<|im_start|>system\nYou are a helpful AI assistant.<|im_end|>\n"


def write_careless_model(folder: Path) -> str:
    """The real model, with a wrong label and eos token, and a token that has no embedding."""
    linked_model(folder, eos_token_id=0)
    edit_json(folder / "generation_config.json", eos_token_id=0)
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="LlamaTokenizerFast",
        eos_token="<|endoftext|>",
        pad_token="<|late|>",
        chat_template=PREAMBLE + CARELESS_TEMPLATE,
    )
    return str(folder)
