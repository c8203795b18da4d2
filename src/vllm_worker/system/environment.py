"""The only module that touches the process's environment.

A command reads it once, into `Settings`. What is written is for vLLM, the other libraries and
child processes, and is never read back as configuration.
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
    """A variable through which a library or a parent process tells its state."""
    return os.environ.get(name)


def is_switched_on(variables: Mapping[str, str], *names: str) -> bool:
    return any(variables.get(n, "").strip().lower() in ("1", "true", "yes", "on") for n in names)
