"""Reads the variables that change the limits on a job. Each is a field of JobLimits."""

import dataclasses
from collections.abc import Mapping

from vllm_worker.limits import JobLimits
from vllm_worker.settings.draft import Draft
from vllm_worker.settings.values import COUNT
from vllm_worker.vllm_facts.facts import Flag

_SECONDS = Flag("seconds", "float", above=0)
LIMIT_VARIABLES = {
    field.name.upper(): _SECONDS if field.type is float else COUNT
    for field in dataclasses.fields(JobLimits)
}


def read_limits(draft: Draft, given: Mapping[str, str]) -> JobLimits:
    values = {
        name: draft.read(shape, given.get(name), name) for name, shape in LIMIT_VARIABLES.items()
    }
    chosen = {name.lower(): value for name, value in values.items() if value is not None}
    draft.sources |= {field: field.upper() for field in chosen}
    return JobLimits(**chosen)
