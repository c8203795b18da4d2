"""Holds one import path that was released: `vllm_worker.boot.stock.handler`."""
