"""Checks a list of prompts, and names the invalid one. vLLM would only refuse the whole list."""

from vllm_worker.jobs.refusals import invalid

_HINT = 'Correct it, or send the prompts as a "batch", in which each fails alone.'


def check_prompt_list(prompts: list[object], *, text_only: bool = False) -> None:
    if not text_only and (not prompts or type(prompts[0]) in (int, float)):
        if not _is_token_ids(prompts):
            raise invalid('"prompt" is a list, but not of token ids or of prompts.', "Send text.")
        return
    wants_text = text_only or type(prompts[0]) is not list
    for index, prompt in enumerate(prompts):
        if not (type(prompt) is str if wants_text else _is_token_ids(prompt)):
            wanted = "text" if wants_text else "a list of token ids"
            raise invalid(f"Prompt {index}: it is not {wanted}.", _HINT)


def _is_token_ids(value: object) -> bool:
    if type(value) is not list:
        return False
    return set(map(type, value)) <= {int} or all(
        type(item) is int or (type(item) is float and item.is_integer()) for item in value
    )
