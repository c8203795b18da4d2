"""Orders passages by how well they answer a question, with a reranking model.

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


passages = ["Bread needs yeast to rise.", "Paris is the capital of France."]
body = {"query": "What is the capital of France?", "documents": passages}
for result in run({"route": "/v1/rerank", "body": body})["results"]:
    print(f"{result['relevance_score']:.2f} {passages[result['index']]}")
