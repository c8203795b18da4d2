"""Reads the two sources that use vLLM's own option names: a YAML file and VLLM_EXTRA_ARGS."""

import contextlib
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_worker.settings.draft import Draft
from vllm_worker.settings.legacy import IGNORED, TRANSLATED
from vllm_worker.settings.names import CONFIG_FILE, EXTRA_ARGS, is_listener_flag
from vllm_worker.settings.values import BadValue, parse_json
from vllm_worker.system.text import decode_text
from vllm_worker.system.wording import did_you_mean
from vllm_worker.vllm_facts.facts import Flag

if TYPE_CHECKING:
    import yaml

_OPTION = re.compile(r"--?[A-Za-z]")
_LARGEST_FILE = 1 << 20
_SCALAR_TAGS = ("str", "int", "float", "bool", "timestamp")

Option = tuple[str, list[str]]


def read_text_file(path: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError("it is larger than 1 MB")
        return decode_text(data)
    except OSError as error:
        raise BadValue(f"cannot be read: {error.strerror}") from error
    except (ValueError, RuntimeError) as error:
        raise BadValue(f"cannot be read: {error}") from error


def apply_config_file(draft: Draft, path: str) -> None:
    with draft.checking(CONFIG_FILE, path):
        for key, value in _parse_yaml(read_text_file(path)).items():
            _apply(draft, "--" + key.strip().lstrip("-").lower(), value, f"{key} in {path}")


def split_extra_args(draft: Draft, text: str) -> list[Option]:
    """Splits the text as a shell would, into options and their values. No shell is run."""
    try:
        words = shlex.split(re.sub(r"\\\r?\n", " ", text))
    except ValueError as error:
        draft.faults.append(f"{EXTRA_ARGS} cannot be split into words: {str(error).lower()}.")
        return []
    if words[:2] == ["vllm", "serve"]:
        words[:2] = ["--model"] if words[2:] and not _OPTION.match(words[2]) else []
    options: list[Option] = []
    for word in words:
        if re.fullmatch(r"-O=?\w*", word):
            level = word[2:].lstrip("=")
            options.append(("--optimization-level", [level] if level else []))
        elif _OPTION.match(word):
            option, equals, value = word.partition("=")
            options.append((option, [value] if equals else []))
        elif options:
            options[-1][1].append(word)
        else:
            draft.faults.append(f"{EXTRA_ARGS} must start with an option, such as --max-model-len.")
            return []
    return options


def apply_extra_args(draft: Draft, options: list[Option]) -> None:
    repeated: dict[str, list[str]] = {}
    for option, words in options:
        source = f"{option} in {EXTRA_ARGS}"
        flag, _ = _find(draft, option.partition(".")[0])
        if flag is None or is_listener_flag(flag.name):
            _apply(draft, option, None, source)
        elif flag.words == "repeated":
            repeated.setdefault(flag.name, []).extend(words)
            _apply(draft, option, repeated[flag.name], source)
        elif flag.kind == "bool" and not words:
            _apply(draft, option, True, source)
        elif not words:
            draft.faults.append(f"{source} needs a value.")
        elif flag.words == "many":
            _apply(draft, option, words, source)
        elif len(words) > 1:
            draft.faults.append(f"{source} takes one value, not {len(words)}; put it in quotes.")
        else:
            _apply(draft, option, words[0], source)


def _parse_yaml(text: str) -> dict[str, object]:
    import yaml

    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise BadValue("must hold lines of the form `max-model-len: 4096`")
        return dict(_pairs(root, yaml.SafeLoader("")))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # Both look like ordinary spaces in an editor, and PyYAML's message does not name them.
        suspects = {"\t": "tabs", "\xa0": "no-break spaces"}
        advice = "".join(
            f"; replace its {name} with spaces" for c, name in suspects.items() if c in text
        )
        raise BadValue(f"is not valid YAML: line {line}: {error.problem}{advice}") from error
    except BadValue:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise BadValue(f"is not valid YAML: {str(error).splitlines()[0]}") from error


def _pairs(root: "yaml.MappingNode", loader: "yaml.SafeLoader") -> Iterator[tuple[str, object]]:
    keys = [str(key.value).lower().replace("_", "-") for key, _ in root.value]
    for key in keys:
        if keys.count(key) > 1:
            raise BadValue(f"sets {key} twice")
    loader.flatten_mapping(root)
    for key, value in root.value:
        # Scalars are kept as text, because YAML would turn the revision 1.10 into 1.1, and 0123
        # into 83.
        as_typed = isinstance(value.value, str) and value.tag.rpartition(":")[2] in _SCALAR_TAGS
        yield str(key.value), value.value if as_typed else loader.construct_document(value)


def _find(draft: Draft, option: str) -> tuple[Flag | None, bool]:
    """Returns the flag for an option, and whether the option is its negation, such as --no-x."""
    option = option.replace("_", "-")
    for flag in draft.facts.flags.values():
        if option in flag.options + flag.negations:
            return flag, option in flag.negations
    return None, False


def _apply(draft: Draft, option: str, value: object, source: str) -> None:
    option, _, path = option.partition(".")
    flag, negated = _find(draft, option)
    if flag is None:
        _unknown(draft, option, source)
    elif is_listener_flag(flag.name):
        draft.warnings.append(f"{source} is ignored: it sets up the listener of `vllm serve`.")
    elif flag.name == "config":
        draft.faults.append(f"{source} is not allowed: one config file cannot name another.")
    elif path and flag.kind not in ("json", "json_or_str"):
        draft.faults.append(f"{source} names a key, but {option} is not a JSON object.")
    elif path:
        draft.give(flag.name, _with_key(draft.flags.get(flag.name), path, value), source)
    elif negated:
        draft.give_opposite(flag.name, value, source)
    else:
        draft.give(flag.name, value, source)


def _unknown(draft: Draft, option: str, source: str) -> None:
    variable = option.lstrip("-").replace("-", "_").upper()
    if variable == "VLLM_RELEASE":  # worker-vllm's configs note the release that they were tried on
        draft.warnings.append(f"{source} is ignored: vLLM {draft.facts.vllm_version} is installed.")
    elif variable in IGNORED:
        draft.warnings.append(f"{source} is ignored. {IGNORED[variable]}")
    elif variable in TRANSLATED:
        draft.faults.append(f"{source} is gone from vLLM; use {TRANSLATED[variable]}.")
    else:
        options = [flag.options[0] for flag in draft.facts.flags.values()]
        suggestion = did_you_mean(option.replace("_", "-"), options)
        version = draft.facts.vllm_version
        draft.faults.append(f"{source} is not an option of vLLM {version}{suggestion}.")


def _with_key(current: object, path: str, value: object) -> dict[str, object]:
    """Applies vLLM's dotted form.

    `--flag.a.b 1` sets one key, and `--flag.a+ x,y` extends a list.
    """
    merged = dict(current) if isinstance(current, dict) else {}
    key, _, rest = path.partition(".")
    if rest:
        merged[key] = _with_key(merged.get(key), rest, value)
    elif key.endswith("+"):
        earlier = merged.get(key[:-1])
        merged[key[:-1]] = (earlier if isinstance(earlier, list) else []) + str(value).split(",")
    else:
        merged[key] = value
        with contextlib.suppress(BadValue):
            merged[key] = parse_json(value) if isinstance(value, str) else value
    return merged
