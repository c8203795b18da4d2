"""`vllm-worker export`: prints an endpoint as a file for `deploy --file`."""

import argparse

from vllm_worker.client.endpoint_body import spec_of
from vllm_worker.client.endpoint_file import as_endpoint_file
from vllm_worker.client.rest import rest_client
from vllm_worker.system import environment


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-worker export",
        description="Print an endpoint as a file. Variables that may be secret are only named.",
        epilog="example: vllm-worker export chat > endpoint.yaml",
    )
    parser.add_argument("endpoint", help="its name or id")
    name = parser.parse_args(argv).endpoint
    print(as_endpoint_file(spec_of(rest_client(environment.read()).require(name))), end="")
    return 0
