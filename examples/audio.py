"""Transcribes an audio file: `python audio.py FILE`.

Set RUNPOD_API_KEY, and set ENDPOINT_URL to https://api.runpod.ai/v2/<id>.
For `vllm-worker serve`, use http://127.0.0.1:8000/v2/local and any key.
"""

import base64
import os
import sys
from pathlib import Path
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


file = base64.b64encode(Path(sys.argv[1]).read_bytes()).decode()
print(run({"route": "/v1/audio/transcriptions", "body": {"file": file}})["text"])
