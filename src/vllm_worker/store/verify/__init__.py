"""Checks that a model's files are complete and undamaged."""
