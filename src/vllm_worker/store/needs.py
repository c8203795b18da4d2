"""What the engine will ask of a model's folder, and what a check of it found."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError

Role = Literal["model", "draft", "adapter", "tokenizer", "config", "code"]
INCOMPLETE = Code.MODEL_INCOMPLETE
_FAULTS_SHOWN = 20


@dataclass(frozen=True)
class Needs:
    role: Role = "model"
    config: bool = True
    tokenizer: bool = True
    weights: bool = True
    processor: bool = True
    load_format: str = "auto"
    ignore_patterns: tuple[str, ...] = ()
    quantization: str | None = None
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    transformers_backend: bool = False
    code_repo: str | None = None  # where the model's own code comes from, if not from beside it
    code_revision: str | None = None
    modules: tuple[str, ...] = ()  # the Python files wanted of a repo in the role "code"
    # What is built into the installed libraries. Empty where that is not known.
    architectures: frozenset[str] = frozenset()
    model_types: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Fault:
    name: str
    problem: str  # continues a sentence that starts with the name
    code: str = INCOMPLETE  # any other code is a fault that no download mends
    hint: str = ""
    # Set if the engine can do without the file: worth fetching, but never worth refusing for.
    fallback: str = ""

    def __str__(self) -> str:
        return f"{self.name} {self.problem}"


@dataclass
class Findings:
    faults: list[Fault] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # the files that make the model what it is
    weights: list[str] = field(default_factory=list)
    weight_format: str | None = None
    hidden: set[str] = field(default_factory=set)  # files that the engine must not pick up
    rewritten: dict[str, bytes] = field(default_factory=dict)  # repairs, made in the view
    needs_mistral_tokenizer: bool = False  # which vLLM would not see from these files alone
    config: dict[str, Any] = field(default_factory=dict)
    has_chat_template: bool = False
    built_in_instead: set[str] = field(default_factory=set)  # configs whose auto_map is dropped
    foreign_code: dict[str, set[str]] = field(default_factory=dict)  # repo -> its Python files

    @property
    def blocking(self) -> list[Fault]:
        return [fault for fault in self.faults if not fault.fallback]

    @property
    def refused(self) -> bool:
        return any(fault.code != INCOMPLETE for fault in self.faults)


def describe_faults(faults: Iterable[Fault]) -> str:
    lines = [f"- {fault}" for fault in faults]
    if len(lines) > _FAULTS_SHOWN:
        lines[_FAULTS_SHOWN:] = [f"- and {len(lines) - _FAULTS_SHOWN} more; `doctor` lists them"]
    return "\n".join(lines)


def faults_error(subject: str, faults: list[Fault], hint: str, blame: Blame) -> WorkerError:
    """All faults in one error. `hint` serves those that bring none of their own."""
    faults = sorted(faults, key=lambda fault: not fault.hint)
    hints = dict.fromkeys(fault.hint or hint for fault in faults)
    code = next((fault.code for fault in faults if fault.code != INCOMPLETE), INCOMPLETE)
    return WorkerError(code, f"{subject}:\n{describe_faults(faults)}", " ".join(hints), blame)
