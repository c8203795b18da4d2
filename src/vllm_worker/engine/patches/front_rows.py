"""The rows of the table for the patches that work in the worker's own process, around the app."""

from vllm_worker.engine.patches.rows import Patch

FRONT_ROWS: list[Patch] = []
