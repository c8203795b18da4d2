"""Scores the parsers chosen for real chat templates against parser_labels.toml.

    python -m benchmarks.parser_choice trl/trl/chat_templates ik_llama.cpp/models/templates

Each template gets a small tokenizer with its marks as tokens, since the real ones are not at hand.
"""

import argparse
import sys
import tempfile
import tomllib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from testbed.tokenizers import write_tokenizer
from vllm_worker.engine.parsers.choice import choose
from vllm_worker.engine.parsers.subject import Choice, Subject

_KINDS = ("tools", "reasoning")


@dataclass(frozen=True)
class Label:
    model_type: str
    tokens: list[str]
    right: dict[str, list[str]]  # by kind; "" is no parser


def read_labels() -> dict[str, Label]:
    labels = {}
    text = Path(__file__).with_name("parser_labels.toml").read_text()
    for group in tomllib.loads(text)["label"]:
        right = {kind: group.get(kind, [""]) for kind in _KINDS}
        for name, model_type in group["templates"].items():
            labels[name] = Label(model_type, group.get("tokens", []), right)
    return labels


def choice_for(template: Path, tokens: list[str], model_type: str) -> Choice:
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(folder), template.read_text())
        tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        tokenizer.add_tokens(tokens)
        tokenizer.save(f"{folder}/tokenizer.json")
        subject = Subject(tokenizer=folder, model_type=model_type)
        return choose(subject) if subject.may_have_markup() else Choice()


def verdict(chosen: str, right: list[str]) -> str:
    if chosen not in right:
        return "wrong" if chosen else "missed"
    return "needs none" if "" in right else "right"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="folders of .jinja files")
    folders = parser.parse_args().folders
    templates = [file for folder in folders for file in sorted(folder.glob("*.jinja"))]
    if not templates:
        parser.error("these folders hold no .jinja file")
    labels = read_labels()
    counts: Counter[tuple[str, str]] = Counter()
    needed: Counter[str] = Counter()
    for template in templates:
        label = labels.get(template.stem.removesuffix("_training"))
        if label is None:
            print(f"{template.stem}: no label, so not counted. {choice_for(template, [], '')}")
            continue
        choice = choice_for(template, label.tokens, label.model_type)
        for kind, right in label.right.items():
            chosen = getattr(choice, kind) or ""
            result = verdict(chosen, right)
            counts[kind, result] += 1
            counts[kind, "all"] += 1
            needed[kind] += "" not in right
            if result in ("wrong", "missed"):
                expected = " or ".join(name or "none" for name in right)
                print(f"{template.stem}: {kind} {result}: {chosen or 'none'}, not {expected}")
    for kind in _KINDS:
        print(
            f"{kind}: right for {counts[kind, 'right']} of the {needed[kind]} that need a parser,"
            f" missed for {counts[kind, 'missed']},"
            f" wrong for {counts[kind, 'wrong']} of all {counts[kind, 'all']}"
        )
    return any(counts[k, "wrong"] or counts[k, "right"] < 0.9 * needed[k] for k in _KINDS)


if __name__ == "__main__":
    sys.exit(main())
