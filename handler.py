"""The worker's entry point, in the checkout and in the image. docs/handlers.md has examples."""

import vllm_worker

# Replace this with a function of your own.
handler = vllm_worker.handler

if __name__ == "__main__":
    vllm_worker.start(handler)
