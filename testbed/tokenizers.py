"""A tokenizer folder for any chat template, with that template's marks as tokens of their own."""

import json
import re
from pathlib import Path

from testbed.real_models import model_files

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
