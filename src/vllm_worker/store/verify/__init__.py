"""Whether a model's files are whole."""
