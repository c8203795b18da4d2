"""Sends several inputs as one job. Each input succeeds or fails on its own.

Set RUNPOD_API_KEY, and set ENDPOINT_URL to https://api.runpod.ai/v2/<id>.
For `vllm-worker serve`, use http://127.0.0.1:8000/v2/local and any key.
"""

import os
import sys
from typing import Any

import requests


def run(job_input: dict[str, Any]) -> Any:
    """Runs a job and returns its output. /runsync waits at most 90 s for the job to finish."""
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
