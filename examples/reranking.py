"""Uses a reranking model to sort passages by how well they answer a question.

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


passages = ["Bread needs yeast to rise.", "Paris is the capital of France."]
body = {"query": "What is the capital of France?", "documents": passages}
for result in run({"route": "/v1/rerank", "body": body})["results"]:
    print(f"{result['relevance_score']:.2f} {passages[result['index']]}")
