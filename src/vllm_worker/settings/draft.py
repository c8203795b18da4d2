"""Holds the settings while they are being read: values, their sources, faults and warnings."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm_worker.privacy.plain_variables import is_plain
from vllm_worker.settings.lora import parse_lora_modules
from vllm_worker.settings.values import BadValue, convert
from vllm_worker.system.variable_text import clean
from vllm_worker.system.wording import shorten
from vllm_worker.vllm_facts.facts import Facts, Flag
from vllm_worker.vllm_facts.flag_names import FlagName

_LONGEST_SHOWN = 200
# vLLM's parser accepts any name for these. Without a plugin, an unknown name fails only late in the
# start.
_PLUGIN_FLAGS = {
    FlagName.TOOL_CALL_PARSER: FlagName.TOOL_PARSER_PLUGIN,
    FlagName.REASONING_PARSER: FlagName.REASONING_PARSER_PLUGIN,
}
_PARSER_WORDS = {"auto": "auto", **dict.fromkeys(("off", "none", "false"), "off")}


class Draft:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.flags: dict[str, Any] = {}
        self.sources: dict[str, str] = {}
        self.faults: list[str] = []
        self.warnings: list[str] = []

    @contextmanager
    def checking(self, source: str, value: object) -> Iterator[None]:
        """Records a BadValue and continues, so that one start reports every fault."""
        try:
            yield
        except BadValue as error:
            self.faults.append(describe_fault(source, value, error))

    def read(self, shape: Flag, value: object, source: str) -> Any:
        """Converts `value` to the type of `shape`. Returns None if it is unset or invalid."""
        with self.checking(source, value):
            if shape.name == FlagName.LORA_MODULES:
                return parse_lora_modules(value)
            return convert(shape, value)
        return None

    def give(self, name: str, value: object, source: str) -> None:
        """Converts a user's value for a flag, and stores it in place of any earlier value."""
        typed = self.read(self.facts.flags[name], value, source)
        if name in _PLUGIN_FLAGS:
            typed = _PARSER_WORDS.get(clean(str(value)).lower(), typed) if value else typed
        if typed is not None:
            self.put(name, typed, source)

    def give_opposite(self, name: str, value: object, source: str) -> None:
        """Like `give`, for a name that negates the flag, such as DISABLE_X for ENABLE_X."""
        typed = self.read(self.facts.flags[name], value, source)
        if typed is not None:
            self.put(name, not typed, source)

    def put(self, name: str, value: object, source: str) -> None:
        """Stores a value that is already converted."""
        self.flags[name] = value
        self.sources[name] = source

    def add_key(self, name: str, key: str, value: object, source: str) -> None:
        """Adds a key to a flag whose value is a JSON object, unless the object has that key."""
        current = self.flags.get(name, {})
        if key not in current:
            sources = filter(None, (self.sources.get(name), source))
            self.put(name, {**current, key: value}, ", ".join(sources))
        elif current[key] != value:
            self.warnings.append(f"{source} is ignored, because {name.upper()} sets {key}.")

    def refine(self, name: str, refine: Callable[[Any], Any]) -> None:
        """If the flag is set, replaces its value with `refine(value)`."""
        if name in self.flags:
            with self.checking(self.sources[name], self.flags[name]):
                self.flags[name] = refine(self.flags[name])

    def check_parser_names(self) -> None:
        for name, plugin in _PLUGIN_FLAGS.items():
            if name in self.flags and plugin not in self.flags:
                closed = dataclasses.replace(self.facts.flags[name], open_choices=False)
                self.read(closed, self.flags[name], self.sources[name])


def describe_fault(source: str, value: object, error: BadValue) -> str:
    name, _, place = source.partition(" ")
    # Only simple values are quoted in the message, because JSON and URLs may hold credentials.
    is_word = isinstance(value, str | int | float) and not any(c in str(value) for c in "{@?")
    if not is_word or not is_plain(name, str(value)):
        return f"{source} {error}."
    return f"{name}={shorten(repr(value), _LONGEST_SHOWN)} {place}".rstrip() + f" {error}."
