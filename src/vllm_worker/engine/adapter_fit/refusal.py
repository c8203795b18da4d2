"""Why an adapter is refused. Only its text crosses vLLM's processes, so the fix is part of that."""

import re

OWN_BASE = "Serve it on the model that it was trained on."
MERGE = "Merge the adapter into its base model, and serve that."
SAVE_AGAIN = "Save the adapter again with PEFT."

_TEXT = re.compile(r"The adapter \S.*? cannot be used: (.*) Fix: (.*)", re.DOTALL)


class Refusal(ValueError):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem, fix)
        self.problem, self.fix = problem, fix

    def text(self, adapter: str) -> str:
        return f"The adapter {adapter} cannot be used: {self.problem} Fix: {self.fix}"

    @classmethod
    def within(cls, text: str) -> "Refusal | None":
        found = _TEXT.search(text)
        return cls(found[1], found[2]) if found else None
