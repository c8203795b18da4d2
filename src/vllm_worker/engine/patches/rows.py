"""The types that the table of patches (table.py) is written in."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum

Release = tuple[int, ...]


class Purpose(StrEnum):
    SPEED = "speed"  # without the patch, the worker is only slower
    SAFETY = "safety"  # without it, one caller could harm or observe another, or the host
    CORRECTNESS = "correctness"  # without it, an answer could be wrong


class Feature(StrEnum):
    """A part of the worker that can be refused alone. The value is what an error calls it."""

    ADAPTERS = "LoRA adapters"
    MEDIA = "images, audio and video"
    MEDIA_URLS = "media URLs"
    RESPONSES = "the Responses API"
    STRUCTURED_OUTPUT = "structured output"
    TOOL_CALLS = "tool calls"


@dataclass(frozen=True)
class InReleases:
    """The first and the last release of vLLM that have something, if not all of them do."""

    _: KW_ONLY
    since: Release | None = None
    until: Release | None = None

    def is_in(self, release: Release) -> bool:
        return (self.since or release) <= release <= (self.until or release)


@dataclass(frozen=True)
class Name(InReleases):
    """A name in another package, written as "module:attribute" or "module:Class.attribute".

    `evidence` is a piece of source code which shows that the package still uses the name. The
    contract test looks for it in the module `within`, which by default is the name's own.
    """

    path: str
    evidence: str = ""
    within: str = ""

    @property
    def module(self) -> str:
        return self.path.partition(":")[0]

    @property
    def attribute(self) -> str:
        return self.path.partition(":")[2]

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def __str__(self) -> str:
        return self.path.replace(":", ".")


class Replaced(Name):
    """A name to which the patch assigns."""


class Read(Name):
    """A private name that the patch only reads or calls."""


@dataclass(frozen=True)
class Source(InReleases):
    """More source code that a patch relies on. Only the contract test looks for it."""

    module: str
    text: str


@dataclass(frozen=True)
class Patch:
    """Names that stand or fall together.

    If one is missing, a speed patch is turned off. Any other patch then takes down its `feature`,
    or the whole start if it has none.
    """

    id: str
    purpose: Purpose
    summary: str  # completes the sentence "The worker needs it to ..."
    names: Sequence[Name]
    feature: Feature | None = None
    relies_on: Sequence[Source] = ()
