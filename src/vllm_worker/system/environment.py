"""The only module that touches the process's environment.

A command reads it with `read`, and hands that copy to `Settings`. `write` sets variables for vLLM,
the other libraries and child processes. `shared` reads the live environment: RunPod's variables, a
library's state, and the few switches that we write ourselves so that child processes inherit them.
"""

import os
from collections.abc import Mapping

Changes = Mapping[str, str | None]


def read() -> dict[str, str]:
    return dict(os.environ)


def write(changes: Changes) -> None:
    """None removes a variable."""
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def shared(name: str) -> str | None:
    """The current value of a variable that RunPod, a library or `write` has set."""
    return os.environ.get(name)


def is_switched_on(variables: Mapping[str, str], *names: str) -> bool:
    return any(variables.get(n, "").strip().lower() in ("1", "true", "yes", "on") for n in names)
