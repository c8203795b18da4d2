"""What the worker knows about vLLM without importing it."""
