"""What worker-vllm lets pass in a native job. We serve it too, with a warning."""

from vllm_worker.jobs.request import JobContext, Json


def drop_unknown_model(fields: Json, context: JobContext, warnings: list[str]) -> None:
    """With adapters, the base model's reply could pass for that of a misspelt adapter."""
    name = fields.get("model")
    if (
        name
        and not context.has_adapters
        and name not in (context.served_model, *context.other_models)
    ):
        del fields["model"]
        warnings.append(f'"model" is ignored: this endpoint serves {context.served_model}.')


def fit_max_tokens(fields: Json, context: JobContext, warnings: list[str]) -> None:
    """vLLM stops where the context is full, but refuses to aim beyond the whole of it."""
    for name in ("max_tokens", "max_completion_tokens"):
        if context.context_length and (fields.get(name) or 0) > context.context_length:
            fields[name] = context.context_length
            warnings.append(f'"{name}" is lowered to fit the context of {fields[name]} tokens.')
