"""Reads and writes endpoint.yaml."""

import json
from pathlib import Path

import yaml

from vllm_worker.client.endpoint_spec import EndpointSpec, invalid_option, spec_from
from vllm_worker.client.variables import shown
from vllm_worker.system.text import decode_text

_MOST_BYTES = 2**20
_QUOTE_HINT = (
    "Use plain spaces, not tabs or no-break spaces. "
    "Put a value in quotes if it starts with { or has ': ' in it."
)


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """It takes no aliases, with which a small file can stand for a huge one."""

    def compose_node(self, parent: object, index: object) -> object:
        if self.check_event(yaml.AliasEvent):
            mark = self.peek_event().start_mark
            raise yaml.MarkedYAMLError(problem="aliases (*name) are not read", problem_mark=mark)
        return super().compose_node(parent, index)


def read_endpoint_file(path: Path) -> EndpointSpec:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError("it is larger than 1 MB")
        fields = _as_typed(yaml.compose(decode_text(data), _Loader))
        if not isinstance(fields, dict):
            raise ValueError("it must hold keys and values, such as `name: chat`")
    except OSError as error:
        hint = "Check the path. `vllm-worker init` and `vllm-worker export` write such a file."
        raise invalid_option(f"{path} cannot be read: {error.strerror}.", hint) from None
    except yaml.MarkedYAMLError as error:  # its full text would quote the line
        place = f"{path}, line {error.problem_mark.line + 1}"
        raise invalid_option(f"{place}: {error.problem}.", _QUOTE_HINT) from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise invalid_option(f"{path} cannot be used: {error}.", "Correct the file.") from None
    spec = spec_from(fields, str(path))
    missing = [key for key in ("model", "image") if getattr(spec, key) is None]
    if missing:
        raise invalid_option(f"{path} has no {' and no '.join(missing)}.", "Add it.")
    return spec


def _as_typed(node: object, path: tuple[str, ...] = ()) -> object:
    """Every scalar stays text. YAML's own guesses would make 13.10 into 13.1, and `off` false."""
    is_variable = len(path) == 2 and path[0] == "env"
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") and not is_variable else node.value
    if is_variable:  # a flag that takes JSON
        return json.dumps(_Loader("").construct_document(node), ensure_ascii=False)
    if isinstance(node, yaml.SequenceNode):
        return [_as_typed(item, (*path, "")) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return None
    fields = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.value in fields:
            problem = "a key is given twice, or is not text"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        fields[key.value] = _as_typed(value, (*path, key.value))
    return {key: value for key, value in fields.items() if value is not None}


def as_endpoint_file(spec: EndpointSpec) -> str:
    """A variable that could be a secret is only named, under `secrets`."""
    env = {name: value for name, value in spec.env.items() if shown(name, value) == value}
    safe = spec.model_copy(update={"env": env, "secrets": sorted(spec.env.keys() - env.keys())})
    fields = safe.model_dump(exclude_defaults=True)
    return str(yaml.safe_dump(fields, sort_keys=False, allow_unicode=True))
