"""Accepts, with a warning, two mistakes in a native job that worker-vllm also accepts."""

from vllm_worker.jobs.request import JobContext, Json


def drop_unknown_model(fields: Json, context: JobContext, warnings: list[str]) -> None:
    """Ignores a `model` that is not served here, unless the endpoint has adapters.

    With adapters it must be refused, or a misspelt adapter would get the base model's reply.
    """
    name = fields.get("model")
    if (
        name
        and not context.has_adapters
        and name not in (context.served_model, *context.other_models)
    ):
        del fields["model"]
        warnings.append(f'"model" is ignored: this endpoint serves {context.served_model}.')


def fit_max_tokens(fields: Json, context: JobContext, warnings: list[str]) -> None:
    """Lowers `max_tokens` to the context length, because vLLM refuses any higher value."""
    for name in ("max_tokens", "max_completion_tokens"):
        if context.context_length and (fields.get(name) or 0) > context.context_length:
            fields[name] = context.context_length
            warnings.append(f'"{name}" is lowered to fit the context of {fields[name]} tokens.')
