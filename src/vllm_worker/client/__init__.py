"""From a model's name to a checked endpoint: `plan`, `deploy` and `check`. None needs vLLM."""
