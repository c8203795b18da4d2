"""The one path of a job: `JobRunner`, then `JobScope`, then `Worker`, then the engine."""
