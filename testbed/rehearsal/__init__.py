"""The null GPU: a stub CUDA driver, and what runs real workers on it."""
