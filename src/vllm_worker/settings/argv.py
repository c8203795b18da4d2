"""Turns typed flag values back into command-line arguments for vLLM's parser."""

import json
from collections.abc import Mapping

from vllm_worker.vllm_facts.facts import Facts


def to_argv(flags: Mapping[str, object], facts: Facts) -> list[str]:
    """A value of None leaves its flag out."""
    argv: list[str] = []
    for name, value in flags.items():
        if value is None:
            continue
        flag = facts.flags[name]
        option = flag.options[0]
        if flag.kind == "bool":
            argv += [option] if value else flag.negations[:1]
        elif flag.words == "one":
            # With "=", a value that starts with a dash is not mistaken for an option.
            argv.append(f"{option}={_word(value)}")
        else:
            words = [_word(item) for item in (value if isinstance(value, list) else [value])]
            if flag.words == "repeated":
                argv += [f"{option}={word}" for word in words]
            elif words:
                argv += [option, *words]
    return argv


def _word(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict | list) else str(value)
