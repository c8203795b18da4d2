"""Rewrite the tables of docs/configuration.md from the settings and the installed vLLM."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from vllm_worker.settings import Settings, legacy, names
from vllm_worker.settings.model import OWN_VARIABLES
from vllm_worker.settings.values import accepted
from vllm_worker.vllm_facts.facts import Facts, Flag, load_facts

PAGE = Path(__file__).resolve().parents[1] / "docs" / "configuration.md"
_REGION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_MOST_CHOICES = 8


def render(page: str, facts: Facts) -> str:
    tables = {
        "worker": _own(listener=False),
        "listener": _own(listener=True),
        "aliases": _table(
            ("Alias", "Stands for"),
            ((_code(alias), _code(flag.upper())) for alias, flag in names.ALIASES.items()),
        ),
        "translated": _table(
            ("Variable", "Becomes"), ((_code(n), new) for n, new in legacy.TRANSLATED.items())
        ),
        "ignored": _table(
            ("Variables", "Instead"),
            (
                (_code(*(n for n in group.split() if n.lower() not in facts.flags)), advice)
                for advice, group in legacy.IGNORED_GROUPS.items()
            ),
        ),
        "left_out": _code(*(n.upper() for n in facts.flags if names.is_listener_flag(n))) + "\n",
        "flags": _flags(facts),
    }
    rendered = _REGION.sub(lambda region: region[1] + tables.pop(region[2]) + region[3], page)
    if tables:
        raise ValueError(f"{PAGE.name} has no region for: {', '.join(tables)}")
    return rendered


def _own(*, listener: bool) -> str:
    rows = [
        (
            _code(*variable.names.split()),
            _takes(variable.shape),
            variable.default or _default(Settings.model_fields[field].default),
            variable.meaning,
        )
        for field, variable in OWN_VARIABLES.items()
        if variable.listener == listener
    ]
    return _table(("Variable", "Takes", "Default", "Meaning"), rows)


def _flags(facts: Facts) -> str:
    release = facts.vllm_version.partition("+")[0]
    return f"As of vLLM {release}: {_code(*sorted(names.flag_variables(facts)))}.\n"


def _takes(flag: Flag) -> str:
    if flag.words != "one":
        return "a list"
    if len(flag.choices) > _MOST_CHOICES:
        return f"{', '.join(flag.choices[:_MOST_CHOICES])}, ..."
    return ", ".join(flag.choices) or accepted(flag)


def _default(value: object) -> str:
    if value in (None, "", [], ()):
        return ""
    return _code(str(value) if isinstance(value, str | Path) else json.dumps(value))


def _code(*words: str) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text(), load_facts()))
