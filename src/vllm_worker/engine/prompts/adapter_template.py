"""The chat template that an adapter was trained with, from the files beside its weights."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.engine.prompts.form import QUESTION, Vocabulary
from vllm_worker.engine.prompts.messages import names_role
from vllm_worker.engine.prompts.sandbox import Overrun, Sandbox
from vllm_worker.errors import WorkerError
from vllm_worker.system.text import decode_text, parse_loose_json

RENDER = "render_adapters_template"  # the variable by which a stand-in reaches the real template
_LARGEST_FILE_BYTES = 4 * 10**6
_LONGEST_TEMPLATE = 200_000
_SMALL_CHAT_BYTES = 64_000
_MOST_MARKS = 20_000
_FIX = "Correct it, or remove it from the adapter to use the model's."


@dataclass(frozen=True)
class TemplateFiles:
    templates: Mapping[str, str]  # "default", and perhaps "tool_use"
    special_tokens: Mapping[str, str]  # the variables eos_token, bos_token and so on
    marks: Mapping[str, str]  # each added token's id, as JSON keys have it

    def differs_from(self, model: "TemplateFiles", tokens: Mapping[str, Any]) -> bool:
        """Trainers save the model's own template beside an adapter as a matter of course."""
        text = "".join(self.templates.values())
        used = {name: token for name, token in self.special_tokens.items() if name in text}
        is_same = all(tokens.get(name) == token for name, token in used.items())
        return bool(text) and not (is_same and self.templates == model.templates)


def read_template_files(folder: Path) -> TemplateFiles:
    """In the order that transformers reads them. Raises ValueError for a file that is unsound."""
    settings = _mapping(folder / "tokenizer_config.json")
    found = settings.get("chat_template") or _mapping(folder / "chat_template.json").get(
        "chat_template"
    )
    listed = found if isinstance(found, list) else [{"name": "default", "template": found}]
    named = {str(e.get("name")): e.get("template") for e in listed if isinstance(e, dict)}
    if default := _read(folder / "chat_template.jinja"):
        named = {"default": decode_text(default)}
    if for_tools := _read(folder / "additional_chat_templates/tool_use.jinja"):
        named["tool_use"] = decode_text(for_tools)
    templates = {name: named[name] for name in ("default", "tool_use") if named.get(name)}
    if not all(isinstance(text, str) for text in templates.values()):
        raise ValueError("chat_template is no text")
    tokens = _mapping(folder / "special_tokens_map.json") | settings
    special = {name: _token(value) for name, value in tokens.items() if name.endswith("_token")}
    added = settings.get("added_tokens_decoder")
    marks = {_token(v): id for id, v in added.items()} if isinstance(added, dict) else {}
    return TemplateFiles(
        {name: str(text) for name, text in templates.items()},
        {name: token for name, token in special.items() if token},
        {mark: id for mark, id in marks.items() if mark.strip()},
    )


def _read(path: Path) -> bytes:
    if not path.is_file():
        return b""
    if path.stat().st_size > _LARGEST_FILE_BYTES:
        raise ValueError(f"{path.name} has more than {_LARGEST_FILE_BYTES:,} bytes")
    return path.read_bytes()


def _mapping(path: Path) -> dict[str, Any]:
    data = _read(path)
    try:
        content = parse_loose_json(data) if data else {}
    except (ValueError, RecursionError):
        raise ValueError(f"{path.name} is not valid JSON") from None
    return content if isinstance(content, dict) else {}


def _token(value: Any) -> str:
    content = value.get("content") if isinstance(value, dict) else value
    return content if isinstance(content, str) else ""


class AdapterTemplate:
    """vLLM gets only a stand-in, because even to compile a template can take any time."""

    def __init__(
        self, name: str, files: TemplateFiles, tokens: Mapping[str, Any], sandbox: Sandbox
    ) -> None:
        self.name, self._files, self._sandbox = name, files, sandbox
        self._tokens = {**tokens, **files.special_tokens}
        self.takes_parts = False  # a message's content as a list, and not as one text

    def source(self, has_tools: bool) -> str:
        templates = self._files.templates
        return templates.get("tool_use" if has_tools else "default") or templates.get("default", "")

    def stand_in(self, has_tools: bool) -> str:
        # vLLM and transformers look in a template's text for what it can take.
        source = self.source(has_tools)
        takes = "content 'developer'" if names_role(source, "developer") else "content"
        given = "messages=messages, add_generation_prompt=add_generation_prompt"
        return "{# " + takes + " #}{{ " + RENDER + "(" + given + ") }}"

    def render(self, variables: Mapping[str, Any]) -> str:
        usual = {"tools": None, "documents": None, **self._tokens}
        try:
            return self._sandbox.render(
                self.source(bool(variables.get("tools"))), usual | dict(variables)
            )
        except Overrun as overrun:
            raise _unusable(self.name, str(overrun)) from None

    def try_out(self, vocabulary: Vocabulary, *, is_multimodal: bool) -> None:
        as_text, as_parts = self._trial(QUESTION), self._trial([{"type": "text", "text": QUESTION}])
        reads_parts = QUESTION in as_parts and f"'{QUESTION}'" not in as_parts
        self.takes_parts = reads_parts and (is_multimodal or QUESTION not in as_text)
        sample = as_parts if self.takes_parts else as_text
        theirs = self._files.marks
        written = {*theirs, *self._files.special_tokens.values()}
        # Both the sample and the list are the adapter's, so the search needs a bound.
        for mark in sorted(written)[:_MOST_MARKS]:
            ours = vocabulary.marks.get(mark)
            agrees = ours is not None and theirs.get(mark) in (None, str(ours))
            if not agrees and mark in sample[:_SMALL_CHAT_BYTES]:
                message = (
                    f"{self.name} writes {mark[:40]}, which is another token in the adapter's"
                    " tokenizer than in the model's."
                )
                hint = "Serve the adapter as MODEL_NAME, with its own tokenizer, or merge it."
                raise WorkerError(Code.TOKENIZER_UNUSABLE, message, hint)

    def _trial(self, content: Any) -> str:
        chat = [{"role": "user", "content": content}, {"role": "assistant", "content": content}]
        with contextlib.suppress(ValueError):
            return self.render({"messages": chat, "add_generation_prompt": False})
        return ""


def _unusable(template_name: str, problem: str) -> WorkerError:
    message = f"{template_name} cannot be used: {problem}."
    return WorkerError(Code.CHAT_TEMPLATE_UNUSABLE, message, _FIX)


def load_adapter_template(
    adapter: str,
    folder: Path,
    tokenizer: Any,
    vocabulary: Vocabulary,
    sandbox: Sandbox,
    *,
    is_multimodal: bool,
) -> AdapterTemplate | None:
    """None if the adapter has no template, or has the model's."""
    name, tokens = f"The chat template of the adapter {adapter}", tokenizer.special_tokens_map
    of_model = TemplateFiles({}, {}, {})
    with contextlib.suppress(OSError, ValueError):
        of_model = read_template_files(Path(tokenizer.name_or_path))
    try:
        files = read_template_files(folder)
        if not files.differs_from(of_model, tokens):
            return None
        for source in files.templates.values():
            if len(source) > _LONGEST_TEMPLATE:
                raise ValueError(f"it has more than {_LONGEST_TEMPLATE:,} characters")
            sandbox.render(source, None)
    except (OSError, ValueError, Overrun) as error:
        problem = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise _unusable(name, problem) from None
    template = AdapterTemplate(name, files, tokens, sandbox)
    template.try_out(vocabulary, is_multimodal=is_multimodal)
    return template
