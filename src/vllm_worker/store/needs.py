"""Describes what the engine needs from a model's folder, and what a check of the folder found."""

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
    """Which parts of a model must be present. It follows from the settings."""

    role: Role = "model"
    config: bool = True
    tokenizer: bool = True
    weights: bool = True
    processor: bool = True
    load_format: str = "auto"
    ignore_patterns: tuple[str, ...] = ()
    quantization: str | None = None
    hf_overrides: Mapping[str, object] = field(default_factory=dict)
    trust_remote_code: bool = False
    transformers_backend: bool = False
    code_repo: str | None = None  # the repo with the model's code, if that is not in the folder
    code_revision: str | None = None
    modules: tuple[str, ...] = ()  # for the role "code": the Python files that are needed
    # What the installed vLLM and transformers support. Empty if that is not known.
    architectures: frozenset[str] = frozenset()
    model_types: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Fault:
    """One problem with one file."""

    name: str
    problem: str  # continues a sentence that starts with the name
    code: str = INCOMPLETE  # with any other code, downloading the file does not help
    hint: str = ""
    # What the engine does without the file. If this is set, the file is fetched when possible, but
    # the fault does not stop the start.
    fallback: str = ""

    def __str__(self) -> str:
        return f"{self.name} {self.problem}"


@dataclass
class Findings:
    """What `check_files` learned about a model's files."""

    faults: list[Fault] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # the files that determine the model's behaviour
    weights: list[str] = field(default_factory=list)
    weight_format: str | None = None
    hidden: set[str] = field(default_factory=set)  # files that the engine must not pick up
    rewritten: dict[str, bytes] = field(default_factory=dict)  # repaired contents, by file
    needs_mistral_tokenizer: bool = False  # vLLM would not detect that from these files
    config: dict[str, Any] = field(default_factory=dict)
    has_chat_template: bool = False
    built_in_instead: set[str] = field(default_factory=set)  # configs whose auto_map is dropped
    foreign_code: dict[str, set[str]] = field(default_factory=dict)  # repo -> its Python files

    @property
    def blocking(self) -> list[Fault]:
        """The faults that stop the start."""
        return [fault for fault in self.faults if not fault.fallback]

    @property
    def refused(self) -> bool:
        """Whether there is a fault that no download can repair."""
        return any(fault.code != INCOMPLETE for fault in self.faults)


def describe_faults(faults: Iterable[Fault]) -> str:
    lines = [f"- {fault}" for fault in faults]
    if len(lines) > _FAULTS_SHOWN:
        lines[_FAULTS_SHOWN:] = [f"- and {len(lines) - _FAULTS_SHOWN} more; `doctor` lists them"]
    return "\n".join(lines)


def faults_error(subject: str, faults: list[Fault], hint: str, blame: Blame) -> WorkerError:
    """Joins the faults into one error. `hint` is used for faults that have no hint of their own."""
    faults = sorted(faults, key=lambda fault: not fault.hint)
    hints = dict.fromkeys(fault.hint or hint for fault in faults)
    code = next((fault.code for fault in faults if fault.code != INCOMPLETE), INCOMPLETE)
    return WorkerError(code, f"{subject}:\n{describe_faults(faults)}", " ".join(hints), blame)
