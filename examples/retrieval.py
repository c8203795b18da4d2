"""A handler that finds the best note for a question, and streams its name and then the answer.

python examples/retrieval.py --test_input '{"input": {"question": "When does the shop open?"}}'
"""

import re
from collections.abc import AsyncIterator
from typing import Any

import vllm_worker

NOTES = {
    "hours": "The shop opens at nine and closes at six.",
    "returns": "Goods can be returned within thirty days.",
    "delivery": "Delivery takes two working days.",
}
index: dict[str, set[str]] = {}


def words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))


def load_index() -> None:
    """Runs once, while the model loads. A real application would open its vector store here."""
    index.update({name: words(text) for name, text in NOTES.items()})


async def handler(job: dict[str, Any]) -> AsyncIterator[dict[str, str]]:
    question = job["input"]["question"]
    source = max(index, key=lambda name: len(index[name] & words(question)))
    yield {"source": source}
    messages = [{"role": "user", "content": f"{NOTES[source]}\n\n{question}"}]
    request = {"messages": messages, "max_tokens": 24, "temperature": 0}
    async for chunk in vllm_worker.stream(request):
        yield {"text": "".join(chunk["choices"][0]["tokens"])}


if __name__ == "__main__":
    vllm_worker.start(handler, on_start=load_index)
