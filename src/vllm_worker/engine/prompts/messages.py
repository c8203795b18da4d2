"""Sees that a template shows the model each message and tool of a chat.

Templates trim, escape and rewrite a text, so it is no use to look for the caller's own. The same
chat is rendered with a number in place of each text, and the numbers are looked for.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.engine.prompts.form import QUESTION, Message, Render
from vllm_worker.errors import WorkerError

_ROLES = ("system", "developer", "user", "assistant", "tool")
INSTRUCTING = ("system", "developer")
_SYNONYMS = {"human": "user"} | dict.fromkeys(("ai", "bot", "chatbot", "gpt", "model"), "assistant")
_OWNERS_FIX = "The endpoint's owner can set CUSTOM_CHAT_TEMPLATE to one that does."
_NUMBER = "97531_"
TOOL_NAME = "tool_86420975"


def with_known_roles(
    chat: list[Message], template: str, takes_any_role: Callable[[], bool]
) -> list[Message]:
    """Reads `User` or `human` as `user`, unless the template has its own use for that role."""
    meant = {}
    for role in {message["role"] for message in chat}.difference(_ROLES):
        plain = role.strip().lower()
        is_usual = plain in _ROLES or plain in _SYNONYMS
        if not is_usual or names_role(template, role):
            continue
        # A model may have been trained on `human`, if its template writes whatever role it gets.
        if plain in _ROLES or not takes_any_role():
            meant[role] = _SYNONYMS.get(plain, plain)
    if not meant:
        return chat
    return [message | {"role": meant.get(message["role"], message["role"])} for message in chat]


def names_role(template: str, role: str) -> bool:
    return f"'{role}'" in template or f'"{role}"' in template


def writes_any_role(render: Render) -> bool:
    text = render([{"role": "narrator", "content": QUESTION}], True)
    return "narrator" in text.lower() and QUESTION in text


def shape_of(chat: list[Message]) -> int:
    """A template treats chats of one shape alike, so each shape is tried once."""
    kinds = [
        (message["role"], bool(message.get("tool_calls")), _must_show(chat, index))
        for index, message in enumerate(chat)
    ]
    neighbours = frozenset(itertools.pairwise([None, *kinds, None]))
    instructions = _instructions(chat)
    return hash((neighbours, min(len(instructions), 3), None in instructions))


def numbered(chat: list[Message]) -> list[Message]:
    copies = []
    for index, message in enumerate(chat):
        number = {"content": f"{_NUMBER}{index}_0"} if message.get("content") else {}
        copies.append(message | number)
        if calls := message.get("tool_calls"):  # vLLM parses their arguments in place
            copies[-1]["tool_calls"] = copy.deepcopy(calls)
    return copies


def dropped_role(chat: list[Message], text: str) -> str | None:
    """That of the first message which is missing from `text`, the numbered chat's prompt."""
    shown = {part.partition("_")[0] for part in text.split(_NUMBER)[1:]}
    hidden = (index for index in range(len(chat)) if str(index) not in shown)
    return next((chat[index]["role"] for index in hidden if _must_show(chat, index)), None)


def _must_show(chat: list[Message], index: int) -> bool:
    """Earlier turns may be left out by design, and so may the words beside a recording."""
    role, content = chat[index]["role"], chat[index].get("content")
    if role == "user":
        return index == len(chat) - 1 and bool(_plain_text(content))
    return role != "assistant" and bool(content)


def _plain_text(content: Any) -> str | None:
    if not isinstance(content, list):
        return content if isinstance(content, str) else None
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    return "\n".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None


def _instructions(chat: list[Message]) -> list[str | None]:
    given = (message.get("content") for message in chat if message["role"] in INSTRUCTING)
    return [_plain_text(content) for content in given if content]


def with_instructions_first(chat: list[Message]) -> list[Message]:
    """Many templates read one system message, at the start, and skip any other."""
    texts = _instructions(chat)
    if not texts or None in texts:
        return chat
    first = {"role": "system", "content": "\n\n".join(map(str, texts))}
    return [first, *(message for message in chat if message["role"] not in INSTRUCTING)]


def dropped_message(role: str, template_name: str) -> WorkerError:
    if role == "user":
        message = f"{template_name} leaves the user's message out of the prompt."
        hint = f"A template must write each message's `content`. {_OWNERS_FIX}"
        return WorkerError(Code.CHAT_TEMPLATE_UNUSABLE, message, hint)
    # Errors are logged, and a role may be any text of the caller's.
    named = f'the role "{role}"' if role.isidentifier() and len(role) < 30 else "an unknown role"
    message = f"{template_name} skips a message with {named}, so the model would never see it."
    hint = 'Put its text in a message with the role "user".'
    if role not in _ROLES:
        hint = 'Use the role "system", "user", "assistant" or "tool".'
    return WorkerError(Code.INVALID_REQUEST, message, hint)


def unlisted_tools(template_name: str) -> WorkerError:
    message = f'{template_name} never lists "tools", so the model would not see them.'
    hint = (
        'Leave them out, or name one in "tool_choice" and give it "strict": true. The endpoint\'s'
        " owner can set CUSTOM_CHAT_TEMPLATE to a template that lists tools."
    )
    return WorkerError(Code.UNSUPPORTED_FIELD, message, hint)
