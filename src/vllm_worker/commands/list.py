"""`vllm-worker list`: the account's endpoints."""

import argparse
import json

from vllm_worker.client.endpoint_body import spec_of
from vllm_worker.client.rest import rest_client
from vllm_worker.client.variables import shown
from vllm_worker.system import environment


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-worker list", description="List the endpoints of RUNPOD_API_KEY's account."
    )
    parser.add_argument("--json", action="store_true", help="print the list as JSON")
    arguments = parser.parse_args(argv)
    rows = []
    for endpoint in rest_client(environment.read()).endpoints():
        spec = spec_of(endpoint)
        rows.append(
            {
                "id": endpoint["id"],
                "name": spec.name,
                "model": spec.model and shown("MODEL_NAME", spec.model),
                "image": spec.image,
                "max_workers": spec.workers.max,
            }
        )
    if arguments.json:
        print(json.dumps({"format_version": 1, "endpoints": rows}, indent=2))
    elif not rows:
        print("This account has no endpoints.")
    else:
        table = [[key.upper() for key in rows[0]]]
        table += [["-" if cell is None else str(cell) for cell in row.values()] for row in rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for line in table:
            print("  ".join(map(str.ljust, line, widths)).rstrip())
    return 0
