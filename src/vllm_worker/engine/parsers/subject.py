"""What a choice of parsers depends on, and what comes of it. This module loads no vLLM."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

TEMPLATE_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "tokenizer_config.json",
)
_MARKUP = re.compile(r"tool|function|think|reason|thought", re.IGNORECASE)
# vLLM writes these models' prompts in code. Each name is a tokenizer mode and a parser.
_WRITTEN_IN_CODE = ("deepseek_v41", "deepseek_v4", "deepseek_v32", "kimi_k3", "inkling")


@dataclass(frozen=True)
class Choice:
    tools: str | None = None
    reasoning: str | None = None
    writes_calls: bool = False
    # If no tool parser fits:
    nearest: str | None = None  # it reads the calls, but not in every way, or it changes answers
    lacking_package: str | None = None  # the family's own parser needs it
    has_reasoning_markup: bool = False
    may_never_think: bool = False  # the template has thoughts, but asks the model for none


# These read marks of their own, and are of use with no other model.
GPT_OSS = Choice(tools="openai", reasoning="openai_gptoss", writes_calls=True)


@dataclass(frozen=True, kw_only=True)
class Subject:
    tokenizer: str  # a folder
    mode: str = "auto"
    trust_remote_code: bool = False
    template: str | None = None  # the owner's, as text or a path
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    model_type: str = ""
    architecture: str = ""

    @property
    def tokenizer_mode(self) -> str:
        if self.mode != "auto":
            return self.mode
        named = (m for m in _WRITTEN_IN_CODE if fold(self.architecture).startswith(fold(m)))
        return next(named, "auto")

    @property
    def is_written_in_code(self) -> bool:
        return self.tokenizer_mode in _WRITTEN_IN_CODE

    def template_text(self) -> str:
        """Every file that may hold the template, as it lies."""
        paths = [Path(self.tokenizer, name) for name in TEMPLATE_FILES]
        if self.template:
            if "{" in self.template or not Path(self.template).is_file():
                return self.template
            paths = [Path(self.template)]
        return "\n".join(path.read_text(errors="replace") for path in paths if path.is_file())

    def may_have_markup(self) -> bool:
        """False saves loading the tokenizer and every parser."""
        return (
            self.tokenizer_mode not in ("auto", "hf", "slow")
            or self.model_type == "gpt_oss"
            or not Path(self.tokenizer).is_dir()
            or Path(self.tokenizer, "tekken.json").exists()
            or bool(_MARKUP.search(self.template_text()))
        )

    def identity(self) -> dict[str, Any]:
        vocabulary = Path(self.tokenizer, "tokenizer.json")
        return asdict(self) | {
            "tokenizer": vocabulary.stat().st_size if vocabulary.is_file() else self.tokenizer,
            "template": hashlib.sha256(self.template_text().encode(errors="replace")).hexdigest(),
        }


def fold(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
