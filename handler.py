"""The worker's entry point. `handler` also runs under a plain `runpod.serverless.start`."""

from vllm_worker.boot.stock import handler
from vllm_worker.commands.run import main

__all__ = ["handler"]

if __name__ == "__main__":
    main()
