"""Keeps what vLLM has compiled, so that the next worker does not compile it again."""
