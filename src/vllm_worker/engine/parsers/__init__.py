"""Chooses tool and reasoning parsers by what they make of the model's own chat template."""
