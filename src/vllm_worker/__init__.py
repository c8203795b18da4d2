"""A serverless vLLM worker for RunPod. The public names are listed in docs/architecture.md."""

__version__ = "0.1.0"
