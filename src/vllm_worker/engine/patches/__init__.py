"""Every change that the worker makes to vLLM, torch and transformers."""
