"""`vllm-worker delete`: deletes an endpoint."""

import argparse

from vllm_worker.client.rest import rest_client
from vllm_worker.commands.confirmation import is_confirmed
from vllm_worker.system import environment


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-worker delete",
        description="Delete an endpoint. Its network volume stays.",
        epilog="example: vllm-worker delete chat",
    )
    parser.add_argument("endpoint", help="its name or id")
    parser.add_argument("--yes", "-y", action="store_true", help="go ahead without asking")
    arguments = parser.parse_args(argv)
    rest = rest_client(environment.read())
    endpoint = rest.require(arguments.endpoint)
    print(
        f"This deletes {endpoint['name']} ({endpoint['id']}) and cancels its jobs. "
        "A new endpoint of that name would have another id and URL."
    )
    if not is_confirmed(arguments.yes):
        return 1
    rest.delete(endpoint["id"])
    print("It is deleted.")
    return 0
