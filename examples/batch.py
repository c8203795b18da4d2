"""Sends several prompts as one job, in which each succeeds or fails alone.

ENDPOINT_URL is https://api.runpod.ai/v2/<id>, or http://127.0.0.1:8000/v2/local.
"""

import os
import sys
from typing import Any

import requests


def run(job_input: dict[str, Any]) -> Any:
    """The one output of a job that takes under 90 s."""
    reply = requests.post(
        f"{os.environ['ENDPOINT_URL']}/runsync",
        headers={"Authorization": f"Bearer {os.environ['RUNPOD_API_KEY']}"},
        json={"input": job_input},
        timeout=120,
    ).json()
    if reply["status"] != "COMPLETED":
        sys.exit(reply.get("error", f"Job {reply['id']} is still {reply['status']}."))
    return reply["output"][0]


items = [
    "The capital of France is",
    {"messages": [{"role": "user", "content": "Name a colour."}]},
    {"prompt": "This one has a typo:", "temprature": 1},
]
for result in run({"batch": items, "temperature": 0, "max_tokens": 8})["results"]:
    if "error" in result:
        print(result["index"], "failed:", result["error"]["hint"])
    else:
        print(result["index"], repr(result["output"]["choices"][0]["tokens"][0]))
