"""Asks several LoRA adapters the same question: `python adapters.py NAME ...`.

Set RUNPOD_API_KEY, and set ENDPOINT_URL to https://api.runpod.ai/v2/<id>.
For `vllm-worker serve`, use http://127.0.0.1:8000/v2/local and any key.
"""

import os
import sys

import openai

client = openai.OpenAI(
    base_url=f"{os.environ['ENDPOINT_URL']}/openai/v1", api_key=os.environ["RUNPOD_API_KEY"]
)

for adapter in sys.argv[1:]:
    reply = client.chat.completions.create(
        model=adapter, messages=[{"role": "user", "content": "Who are you?"}], max_tokens=8
    )
    print(f"{reply.model}: {reply.choices[0].message.content!r}")
