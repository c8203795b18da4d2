"""The one path of a job: its runner, the worker, batches and the pool of adapters."""
