"""Jobs that cost a worker far more than their bytes. Each takes a size, and has a usual one."""

import base64
import functools
import io
import json
import random
from collections.abc import Callable
from typing import Any

SMALL = {"prompt": "Hi", "max_tokens": 2, "temperature": 0}
ONE = {"max_tokens": 1}
HELLO = [{"role": "user", "content": "Hi"}]


def words(count: int) -> str:
    chosen = random.Random(count).choices(
        ["the", "river", "runs", "under", "old", "bridges"], k=count
    )
    return " ".join(chosen)


def schema(properties: int) -> dict[str, Any]:
    fields = {f"p{number}": {"type": "string"} for number in range(properties)}
    return {"messages": HELLO, "guided_json": {"type": "object", "properties": fields}, **ONE}


@functools.cache
def picture(width: int, height: int, kind: str = "PNG", shade: int = 0) -> dict[str, Any]:
    from PIL import Image

    file = io.BytesIO()
    Image.new("1" if kind == "PNG" else "RGB", (width, height), shade).save(file, kind)
    url = f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def about(*pictures: dict[str, Any]) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": list(pictures)}], **ONE}


def history(messages: int, content: object = "ok") -> list[dict[str, Any]]:
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at in range(messages)]


def as_text(job: object) -> str:
    return json.dumps(job, separators=(",", ":"))


def _counting(route: str, body: dict[str, Any]) -> dict[str, Any]:
    return {"route": route, "body": body}


Kind = tuple[Callable[[int], dict[str, Any]], int]

# Long inputs go to /tokenize, which is the whole front end without the engine's arithmetic.
TEXT_KINDS: dict[str, Kind] = {
    "words in a prompt": (lambda n: _counting("/tokenize", {"prompt": words(n)}), 120_000),
    "words, past the context": (lambda n: {"prompt": words(n), **ONE}, 180_000),
    "token ids, past the context": (lambda n: {"prompt": [1234] * n, **ONE}, 200_000),
    "floats for a prompt": (lambda n: {"prompt": [0.5] * n}, 240_000),
    "messages": (lambda n: _counting("/tokenize", {"messages": history(n)}), 5000),
    "bad messages": (lambda n: {"messages": [{"content": 5}] * n}, 6000),
    "bad Responses items": (lambda n: _counting("/v1/responses", {"input": history(n, 5)}), 5000),
    "optional properties": (schema, 100),
    "repeats in a regex": (
        lambda n: {"prompt": "a", "guided_regex": f"(\\w{{1,{n}}} ){{1,{n}}}", **ONE},
        30,
    ),
    "prompts": (lambda n: {"prompt": [f"{at} is" for at in range(n)], "max_tokens": 8}, 400),
    "choices": (lambda n: {"prompt": "Once", "n": n, "max_tokens": 64, "ignore_eos": True}, 25),
    "batch items": (lambda n: {"batch": [f"{at} is" for at in range(n)], "max_tokens": 8}, 400),
    "logprobs": (lambda n: {"prompt": [77] * n, "prompt_logprobs": 20, **ONE}, 4000),
}
PICTURE_KINDS: dict[str, Kind] = {
    "megapixels in a picture": (lambda n: about(picture(4000, 250 * n)), 17),
    "12-megapixel photos": (
        lambda n: about(*(picture(4000, 3000, "JPEG", at % 10) for at in range(n))),
        10,
    ),
}
