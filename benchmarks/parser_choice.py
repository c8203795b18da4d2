"""The parsers chosen for real templates: `python -m benchmarks.parser_choice VLLM_SOURCE`."""

import sys
import tempfile
import time
from pathlib import Path

from testbed.tokenizers import write_tokenizer
from vllm_worker.engine.parsers.choosing import choose
from vllm_worker.engine.parsers.subject import Subject

_PATTERNS = ("examples/tool_chat_template_*.jinja", "rust/src/chat/tests/templates/qwen*.jinja")


def main(source: Path) -> None:
    for file in sorted(path for pattern in _PATTERNS for path in source.glob(pattern)):
        with tempfile.TemporaryDirectory() as folder:
            # No family is given, so the choice rests on the template alone.
            subject = Subject(tokenizer=write_tokenizer(Path(folder), file.read_text()))
            started = time.monotonic()
            choice = choose(subject)
        seconds, name = time.monotonic() - started, file.stem.removeprefix("tool_chat_template_")
        print(f"{name:20} {seconds:4.1f} s", choice)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
