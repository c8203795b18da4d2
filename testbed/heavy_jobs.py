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


def silence(seconds: int, variant: int = 0) -> dict[str, Any]:
    """A small file for a long sound. Variants differ in each 10 s, so that no cache helps."""
    import numpy
    import soundfile

    samples = numpy.zeros(16_000 * seconds, "int16")
    samples[::160_000] = numpy.arange(len(samples[::160_000])) + 100 * variant + 1
    soundfile.write(file := io.BytesIO(), samples, 16_000, format="flac")
    body = {"file": base64.b64encode(file.getvalue()).decode(), "language": "en"}
    return {"route": "/v1/audio/transcriptions", "body": body | {"max_completion_tokens": 1}}


def _photo(number: int) -> dict[str, Any]:
    return about(picture(2000, 1500, "JPEG", number * 0x010307))


def _own_schema(number: int) -> dict[str, Any]:
    fields = {f"p{number}_{at}": {"type": "string"} for at in range(100)}
    return {"messages": HELLO, "guided_json": {"type": "object", "properties": fields}}


def batch_of(item: Callable[[int], object], **shared: Any) -> Callable[[int], dict[str, Any]]:
    return lambda count: {"batch": [item(number) for number in range(count)], **shared}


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

# Each item is within every limit by itself.
TEXT_BATCHES: dict[str, Kind] = {
    "items with 2,100 logprobs": (
        batch_of(lambda at: f"{at} is", max_tokens=100, ignore_eos=True, logprobs=20),
        40,
    ),
    "items of 400,000 tokens, with n": (batch_of(lambda at: [at] * 4000, n=100, **ONE), 4),
    "items of 10,000 words": (
        batch_of(lambda at: _counting("/tokenize", {"prompt": words(10_000 + at)})),
        15,
    ),
    "items with a schema each": (batch_of(_own_schema, **ONE), 6),
    "streamed chats": (
        lambda n: {
            "prompt": [f"{at} is" for at in range(n)],
            "apply_chat_template": True,
            "stream": True,
            "max_tokens": 8,
        },
        200,
    ),
}
PICTURE_BATCHES: dict[str, Kind] = {"items with a 3-megapixel photo": (batch_of(_photo), 15)}
SOUND_BATCHES: dict[str, Kind] = {
    "items with ten minutes of sound": (batch_of(lambda at: silence(600, at)), 15)
}
