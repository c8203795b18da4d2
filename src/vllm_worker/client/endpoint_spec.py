"""The one description of an endpoint. Its file, `deploy`'s flags and the diff all use it."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from vllm_worker.client.image_contents import checked_release
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.system.wording import did_you_mean


def _one_line(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError("must be one line of text")
    return text.strip()


def _matching(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"must be {what}")
        return text

    return AfterValidator(check)


_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Text = Annotated[str, AfterValidator(_one_line)]
Texts = Annotated[list[Text], _OneOrMore]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Version = Annotated[str, _matching(r"\d+\.\d+", "a version such as 13.0")]
VariableName = Annotated[str, _matching(r"[A-Za-z_]\w*", "a variable's name")]


class _Part(pydantic.BaseModel, extra="forbid"):
    """In every part, None or an empty value means that the owner has left it to `deploy`."""


class Gpu(_Part):
    pools: Annotated[list[Annotated[Text, AfterValidator(str.upper)]], _OneOrMore] = []
    count: Positive | None = None
    exclude: Texts = []
    min_cuda: Version | None = None
    cuda_versions: Annotated[list[Version], _OneOrMore] = []


class Workers(_Part):
    min: Count | None = None
    max: Count | None = None
    idle_timeout: Annotated[int, Field(ge=1, le=3600)] | None = None


class Scaling(_Part):
    queue_delay: Annotated[float, Field(ge=0.5, allow_inf_nan=False)] | None = None
    request_count: Positive | None = None


class EndpointSpec(_Part):
    format: Annotated[Literal[1], BeforeValidator(int)] = 1
    name: Text
    model: Text | None = None
    image: Text | None = None
    vllm: Annotated[str, AfterValidator(checked_release)] | None = None
    registry: Text | None = None
    command: Text | None = None
    load_balancer: bool = False
    gpu: Gpu = Gpu()
    workers: Workers = Workers()
    scaling: Scaling = Scaling()
    job_timeout: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = None
    flashboot: Literal["priority"] | bool = True
    volume: Texts = []
    data_centers: Texts = []
    disk: Positive | None = None
    env: dict[VariableName, str] = {}
    secrets: Annotated[list[VariableName], _OneOrMore] = []


def spec_from(fields: Mapping[str, Any], source: str) -> EndpointSpec:
    """Names every fault at once. It quotes no value, as that may be a secret."""
    try:
        return EndpointSpec.model_validate(fields)
    except pydantic.ValidationError as error:
        faults = dict(_described(fault) for fault in error.errors())
        message = " ".join(f"{place} {problem}." for place, problem in faults.items())
        raise invalid_option(f"{source}: {message}", "docs/deploying.md lists the keys.") from None


def _described(fault: Mapping[str, Any]) -> tuple[str, str]:
    path = [str(step) for step in fault["loc"]]
    if fault["type"] == "extra_forbidden":
        part = EndpointSpec.model_fields[path[0]].default if path[1:] else EndpointSpec
        known = (part if isinstance(part, type) else type(part)).model_fields  # type: ignore[attr-defined]
        where = " (variables go under env)" if path[-1].isupper() else ""
        return ".".join(path), f"is not a key{where or did_you_mean(path[-1], list(known))}"
    if fault["type"] == "missing":
        return path[0], "is missing"
    if path[0] == "flashboot":
        return path[0], "must be true, false or priority"
    if fault["type"] == "model_type":
        keys = ", ".join(type(EndpointSpec.model_fields[path[0]].default).model_fields)
        return path[0], f"must be a mapping with the keys {keys}"
    if path[0] == "env" and path[-1] == "[key]":
        return "A name in env", "must be a variable's name: write NAME: value"
    problem = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return ".".join(path[:2]), problem


def invalid_option(message: str, hint: str) -> WorkerError:
    return WorkerError(Code.INVALID_SETTINGS, message, hint, Blame.DEPLOYMENT)
