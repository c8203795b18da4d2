"""Breaks ties between parsers that read the samples equally well."""

import re

from vllm_worker.engine.parsers.subject import Subject, fold

# The plainest reader of each common form, best first. Others add habits of their own family.
_GENERAL = ("hermes", "qwen3_coder", "llama3_json", "pythonic", "mistral", "qwen3", "deepseek_r1")
_USUAL_FOR = {"llama": "llama3_json", "mistral": "mistral", "gemma": "pythonic"}
_FAMILY = re.compile(r"[a-z]+")


def standing(parser: str, subject: Subject) -> tuple[bool, bool, int]:
    """Higher is better: named for the model's generation, for its family, and general."""
    model, stem = fold(subject.model_type), parser.partition("_")[0]
    generality = len(_GENERAL) - _GENERAL.index(parser) if parser in _GENERAL else 0
    if parser == "hermes" and model.startswith("qwen"):  # Qwen's own choice
        return True, True, generality
    is_its_own = model.startswith(stem if stem[-1].isdigit() else fold(parser))
    family = _FAMILY.match(subject.model_type)
    return is_its_own, bool(family and parser.startswith(family[0])), generality


def nearest_tool_parser(subject: Subject) -> str:
    """For a template that gives no evidence."""
    usual = (name for family, name in _USUAL_FOR.items() if subject.model_type.startswith(family))
    return next(usual, _GENERAL[0])
