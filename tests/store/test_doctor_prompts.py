"""`doctor` gives the worker's verdicts on a real tokenizer and its templates."""

import json

import pytest

from testbed.real_models import write_adapter, write_small_model
from testbed.tokenizers import CARELESS_TEMPLATE, edit_json, write_careless_model
from vllm_worker.cli import main


def test_doctor_names_each_repair_and_refusal(machine, capsys, monkeypatch):
    write_adapter(adapter := machine.root / "adapter", width=576)
    (adapter / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    monkeypatch.setenv("LORA_MODULES", f"terse={adapter}")
    assert main(["doctor", write_careless_model(machine.root / "model")]) == 0
    printed = capsys.readouterr().out
    assert "The label LlamaTokenizer changes text" in printed
    assert "model's chat template does not open the model's turn" in printed
    assert "model's chat template ends a turn with <|im_end|>" in printed
    assert "model's chat template never lists tools" in printed
    assert "adapter terse skips system messages" in printed


@pytest.mark.parametrize(
    ("embeddings", "template", "code"),
    [
        (32_000, CARELESS_TEMPLATE, "tokenizer_unusable"),
        (49_152, "<|late|>" + CARELESS_TEMPLATE, "tokenizer_unusable"),
        (49_152, CARELESS_TEMPLATE.replace("m.content", "m.value"), "chat_template_unusable"),
    ],
    ids=["another tokenizer", "a mark with no embedding", "no question"],
)
def test_doctor_refuses_parts_that_do_not_agree(machine, capsys, embeddings, template, code):
    folder = machine.root / "model"
    write_small_model(folder, vocab_size=embeddings)
    edit_json(folder / "tokenizer_config.json", chat_template=template, pad_token="<|late|>")
    assert main(["doctor", "--json", str(folder)]) == 1
    assert json.loads(capsys.readouterr().out)["error"]["code"] == code
