"""How much one job may ask of a worker. Each field has a variable: its name in upper case."""

from dataclasses import dataclass

from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError


@dataclass(frozen=True)
class JobLimits:
    max_job_bytes: int = 32_000_000
    max_job_values: int = 500_000
    max_job_messages: int = 10_000
    max_job_n: int = 256
    max_job_sequences: int = 4096
    max_job_tokens: int = 8_000_000
    max_job_logprobs: int = 500_000
    max_job_pixels: int = 160_000_000
    max_prompt_characters: int | None = None
    max_schema_properties: int = 5000
    max_grammar_seconds: float = 30

    def characters_for(self, context_length: int) -> int:
        return self.max_prompt_characters or max(2_000_000, 8 * context_length)

    def check(self, field: str, amount: int, what: str) -> None:
        """`what` is a plural that follows "The job has 12,345"."""
        if amount > (limit := getattr(self, field)):
            raise exceeded(f"The job has {amount:,} {what}", limit, field.upper())


def exceeded(fact: str, limit: float, variable: str) -> WorkerError:
    shown = f"{limit:,}" if isinstance(limit, int) else f"{limit:g}"
    return WorkerError(
        Code.LIMIT_EXCEEDED,
        f"{fact}; the limit, {variable}, is {shown}.",
        f"Send less in one job, or have the endpoint's owner raise {variable}.",
    )
