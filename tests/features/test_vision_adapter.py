"""An adapter that trained a vision tower, as the model, against PEFT's own logprobs."""

import base64
import io
import json

import pytest
from PIL import Image

from testbed.harness import START_TIMEOUT, Endpoint
from testbed.real_models import linked_model
from testbed.reference import peft_adapter

pytestmark = pytest.mark.engine

ONE_TILE = {"size": {"longest_edge": 512}}


def small_vision_model(folder):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    linked_model(folder, "HuggingFaceTB/SmolVLM-256M-Instruct", without=["model.safetensors"])
    (folder / "generation_config.json").unlink()  # a link, which saving would write through
    config = AutoConfig.from_pretrained(folder)
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256}
    config.text_config.update(sizes | {"num_attention_heads": 2, "num_key_value_heads": 2})
    config.vision_config.update(sizes | {"num_attention_heads": 2})
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    return AutoModelForImageTextToText.from_pretrained(folder)


def test_the_towers_tensors_are_applied_with_no_setting(tmp_path):
    import torch
    from transformers import AutoProcessor

    model = small_vision_model(tmp_path / "base")
    model = peft_adapter(model, tmp_path / "adapter", target_modules=["v_proj", "fc2", "proj"])
    picture, file = Image.new("RGB", (512, 512), "red"), io.BytesIO()
    picture.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}]
    body = {"messages": [{"role": "user", "content": content}]}
    body |= {"max_tokens": 1, "temperature": 0, "return_token_ids": True}
    body |= {"logprobs": True, "top_logprobs": 5}
    images = {"LIMIT_MM_PER_PROMPT": "image=1", "MM_PROCESSOR_KWARGS": json.dumps(ONE_TILE)}
    with Endpoint(MODEL_NAME=str(tmp_path / "adapter"), **images) as worker:
        reply = worker.runsync({"route": "/v1/chat/completions", "body": body}, START_TIMEOUT)
    assert reply["status"] == "COMPLETED", reply["error"]
    [output] = reply["output"]
    [token] = output["choices"][0]["logprobs"]["content"]
    found = [top["logprob"] for top in token["top_logprobs"]]

    processor = AutoProcessor.from_pretrained(tmp_path / "base").image_processor
    inputs = dict(processor([[picture]], return_tensors="pt", **ONE_TILE))

    def best_logprobs():
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([output["prompt_token_ids"]]), **inputs).logits
        return pytest.approx(logits[0, -1].log_softmax(-1).topk(5).values.tolist(), abs=1e-3)

    assert found == best_logprobs()
    for name, parameter in model.named_parameters():
        if "vision_model" in name and "lora_B" in name:
            torch.nn.init.zeros_(parameter)
    assert found != best_logprobs()
