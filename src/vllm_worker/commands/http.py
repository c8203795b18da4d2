"""`vllm-worker http`."""

import argparse

from vllm_worker.boot.http_mode import serve_http
from vllm_worker.boot.main import run_and_exit


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(
        prog="vllm-worker http",
        description="Serve the model over HTTP, with RunPod's /ping. Set HOST, PORT, PORT_HEALTH "
        "and API_KEY in the environment, beside the worker's other variables.",
    ).parse_args(argv)
    run_and_exit(serve_http())
