"""Reads each source of settings in order of precedence, and then checks the result."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.settings import command_line, legacy, names
from vllm_worker.settings.chat_template import load_chat_template
from vllm_worker.settings.draft import Draft
from vllm_worker.settings.hub_url import split_hub_url
from vllm_worker.settings.limit_variables import LIMIT_VARIABLES, read_limits
from vllm_worker.settings.model import OWN_VARIABLES, Settings
from vllm_worker.settings.own_variables import ALSO_FLAGS, read_own, repo_on_main, token
from vllm_worker.settings.parsers import settle_parsers
from vllm_worker.settings.paths import follow_pod_paths
from vllm_worker.settings.values import TEXT, BadValue
from vllm_worker.system.disk import looks_writable
from vllm_worker.system.local_disk import default_local_cache_dir, temporary_cache_dir
from vllm_worker.system.variable_text import (
    is_blank,
    is_service_link,
    misleading_variables,
    usable_variables,
)
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName

DEFAULT_LOCAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_OWN_NAMES = {name for variable in OWN_VARIABLES.values() for name in variable.names.split()}
_OWN_NAMES |= {names.CONFIG_FILE, names.EXTRA_ARGS, *LIMIT_VARIABLES}
_NEEDS = {FlagName.ENABLE_LOG_OUTPUTS: FlagName.ENABLE_LOG_REQUESTS}
_OPEN_TO_THE_CLUSTER = (
    "API_KEY is not set, so every pod of this Kubernetes cluster could use the worker. Set it, or "
    "set HOST=0.0.0.0 to say that something else keeps strangers out."
)


def load_settings(environ: Mapping[str, str], facts: Facts) -> Settings:
    """Raises one WorkerError that lists every fault."""
    draft, given, on_platform = Draft(facts), usable_variables(environ), _is_on_platform(environ)
    own, listener_faults = _gather(draft, environ)
    legacy.apply_speculation(draft, given)
    legacy.apply_rope(draft, given)

    legacy.warn_of_ignored(draft, given)
    _warn_of_unread(draft, given)
    _settle_model(draft, on_platform)
    follow_pod_paths(draft, own, own.get("base_path") or Settings.model_fields["base_path"].default)
    if "lora_sources" in own:
        if draft.flags.get(FlagName.NNODES, 1) > 1:
            draft.faults.append("LORA_SOURCES works on one node only; use LORA_MODULES.")
        draft.put(FlagName.ENABLE_LORA, True, draft.sources["lora_sources"])
    own |= settle_parsers(draft) | {"limits": read_limits(draft, given)}
    _check_flags(draft)
    _check_compiling(draft, own.get("torch_compile"))
    if draft.faults:
        raise _invalid(draft.faults)

    own.update({name: draft.flags.pop(name) for name in ALSO_FLAGS if name in draft.flags})
    own |= _local_disk(own.get("local_cache_dir") or default_local_cache_dir(given), draft)
    if on_platform or "KUBERNETES_SERVICE_HOST" in environ:
        if not (on_platform or own.keys() & {"host", "api_key"}):
            listener_faults.append(_OPEN_TO_THE_CLUSTER)
        own.setdefault("host", "0.0.0.0")
    consumed = _OWN_NAMES | (legacy.TRANSLATED.keys() - facts.variables)
    ours_alone = {name for name in consumed if name.startswith("VLLM_") and name in environ}
    return Settings(
        **own,
        flags=draft.flags,
        on_platform=on_platform,
        variables={name: given[name] for name in given.keys() - settable_variables(facts)},
        engine_env_removals=tuple(sorted(misleading_variables(environ) | ours_alone)),
        sources=draft.sources,
        warnings=tuple(dict.fromkeys(draft.warnings)),
        listener_faults=tuple(listener_faults),
    )


def _is_on_platform(environ: Mapping[str, str]) -> bool:
    return not all(
        is_blank(environ.get(n)) for n in ("RUNPOD_WEBHOOK_GET_JOB", "RUNPOD_ENDPOINT_ID")
    )


def flags_despite_faults(environ: Mapping[str, str], facts: Facts) -> Mapping[str, Any]:
    """Returns the flags that are valid. A node needs its rank even if it cannot start."""
    draft = Draft(facts)
    _gather(draft, environ)
    return draft.flags


def _gather(draft: Draft, environ: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """Reads all sources into `draft`, each overriding those before it.

    Returns the worker's own settings, and the faults that matter only to `vllm-worker http`.
    """
    present = {n: value for n, value in environ.items() if not is_service_link(n, value)}
    given = usable_variables(environ)
    extra_args, path = (
        draft.read(TEXT, given.get(name), name) for name in (names.EXTRA_ARGS, names.CONFIG_FILE)
    )
    options = command_line.split_extra_args(draft, extra_args or "")
    for option, words in list(options):
        if option == "--config" and len(words) == 1:
            options.remove((option, words))
            path = words[0]
    if path:
        command_line.apply_config_file(draft, path)
    legacy.apply_renamed(draft, given)
    _apply_variables(draft, present)
    own, listener_faults = read_own(draft, given)
    command_line.apply_extra_args(draft, options)
    if draft.flags.get(FlagName.NNODES, 1) > 1:
        _apply_multi_node(draft, given)
    return own, listener_faults


def _local_disk(chosen: Path, draft: Draft) -> dict[str, Path]:
    """Falls back to a temporary folder if LOCAL_CACHE_DIR cannot be written."""
    if looks_writable(chosen):
        return {"local_cache_dir": chosen}
    with contextlib.suppress(FileNotFoundError):  # there is no temporary folder either
        spare = temporary_cache_dir()
        if looks_writable(spare):
            draft.warnings.append(f"LOCAL_CACHE_DIR ({chosen}) cannot be written; using {spare}.")
            return {"local_cache_dir": spare, "read_only_cache_dir": chosen}
    return {"local_cache_dir": chosen}


def check_listener(settings: Settings) -> None:
    """Raises for a bad HOST, PORT, PORT_HEALTH or API_KEY. Only `vllm-worker http` calls it."""
    if settings.listener_faults:
        raise _invalid(list(settings.listener_faults))


def _invalid(faults: list[str]) -> WorkerError:
    return WorkerError(
        Code.INVALID_SETTINGS,
        "\n".join(dict.fromkeys(faults)),
        "Correct these in the endpoint's environment variables; docs/configuration.md lists them.",
        Blame.DEPLOYMENT,
    )


def _apply_variables(draft: Draft, present: Mapping[str, str]) -> None:
    for variable, name in names.opposite_variables(draft.facts).items():
        draft.give_opposite(name, present.get(variable), variable)
    for variable, name in names.flag_variables(draft.facts).items():
        if variable not in present or name in names.MULTI_NODE_FLAGS:
            continue
        faults = len(draft.faults)
        draft.give(name, present[variable], variable)
        if variable == "LOG_LEVEL" and len(draft.faults) > faults:
            # Many programs read LOG_LEVEL, each with its own levels, so a bad value is only a
            # warning.
            draft.warnings.append(f"{draft.faults.pop()} It is ignored.")
    for alias, name in names.ALIASES.items():
        earlier, source = draft.flags.get(name), draft.sources.get(name)
        draft.give(name, present.get(alias), alias)
        if source == name.upper() and draft.flags[name] != earlier:
            draft.warnings.append(f"{source} is ignored, because {alias} is set.")


def _apply_multi_node(draft: Draft, given: Mapping[str, str]) -> None:
    for name in names.MULTI_NODE_FLAGS:
        if not draft.sources.get(name, "").endswith(names.EXTRA_ARGS):
            draft.give(name, given.get(name.upper()), name.upper())


def settable_variables(facts: Facts) -> set[str]:
    spellings = (*names.flag_variables(facts), *names.opposite_variables(facts), *names.ALIASES)
    return {*_OWN_NAMES, *spellings, *legacy.TRANSLATED}


def _warn_of_unread(draft: Draft, given: Mapping[str, str]) -> None:
    listener = {name.upper() for name in draft.facts.flags if names.is_listener_flag(name)}
    for name in sorted((listener - _OWN_NAMES) & given.keys()):
        draft.warnings.append(f"{name} is ignored: it sets up the listener of `vllm serve`.")
    draft.warnings += misspelt_variables(given, draft.facts)


def misspelt_variables(given: Mapping[str, str], facts: Facts) -> list[str]:
    listener = {name.upper() for name in facts.flags if names.is_listener_flag(name)}
    known = {*legacy.IGNORED, *facts.variables, *listener}
    misses = names.near_misses(sorted(given), settable_variables(facts), known)
    return [
        f"{name} is not a setting. Did you mean {meant}?"
        for name, meant in misses
        if meant not in given
    ]


def _settle_model(draft: Draft, on_platform: bool) -> None:
    """Applies the default model, turns Hub URLs into ids, and sets the served name."""
    if FlagName.MODEL not in draft.flags:
        if on_platform:
            hints = [w for w in draft.warnings if w.endswith("Did you mean MODEL_NAME?")]
            fault = f"MODEL_NAME is not set. It takes a Hub id, such as {DEFAULT_LOCAL_MODEL}."
            draft.faults += [fault, *hints]
        draft.put(FlagName.MODEL, DEFAULT_LOCAL_MODEL, "the default for local runs")
    for name, revision_flag in (
        (FlagName.MODEL, FlagName.REVISION),
        (FlagName.TOKENIZER, FlagName.TOKENIZER_REVISION),
    ):
        if name not in draft.flags:
            continue
        with draft.checking(draft.sources[name], draft.flags[name]):
            draft.flags[name], revision = split_hub_url(draft.flags[name])
            if revision and draft.flags.get(revision_flag, "main") not in ("main", revision):
                raise BadValue(f"names another revision than {draft.sources[revision_flag]}")
            if revision:
                draft.put(revision_flag, revision, draft.sources[name])
    if FlagName.SERVED_MODEL_NAME not in draft.flags:
        draft.put(
            FlagName.SERVED_MODEL_NAME, [draft.flags[FlagName.MODEL]], draft.sources[FlagName.MODEL]
        )


def _check_flags(draft: Draft) -> None:
    flags, sources = draft.flags, draft.sources
    draft.refine(FlagName.HF_TOKEN, token)
    draft.refine(
        FlagName.CHAT_TEMPLATE, lambda text: load_chat_template(text, draft.facts.chat_templates)
    )
    draft.refine(FlagName.SPECULATIVE_CONFIG, lambda config: _speculation(config, draft))
    draft.check_parser_names()
    for name, needed in _NEEDS.items():
        if flags.get(name) and not flags.get(needed):
            draft.faults.append(f"{sources[name]} needs {needed.upper()} to be set too.")
    if flags.get(FlagName.NODE_RANK, 0) >= flags.get(FlagName.NNODES, 1):
        draft.faults.append(
            f"{sources[FlagName.NODE_RANK]} must be below NNODES; ranks start at 0."
        )
    if FlagName.LORA_MODULES in flags and not flags.get(FlagName.ENABLE_LORA):
        if FlagName.ENABLE_LORA in flags:  # RunPod's console sends false by default
            draft.warnings.append(f"{sources[FlagName.LORA_MODULES]} is set, so LoRA is turned on.")
        draft.put(FlagName.ENABLE_LORA, True, sources[FlagName.LORA_MODULES])
    for adapter in flags.get(FlagName.LORA_MODULES, ()):
        if adapter["name"] in flags[FlagName.SERVED_MODEL_NAME]:
            fault = f"gives an adapter the served model's own name, {adapter['name']}"
            draft.faults.append(f"{sources[FlagName.LORA_MODULES]} {fault}.")


def _check_compiling(draft: Draft, is_wanted: bool | None) -> None:
    flags = draft.flags
    mode = flags.get(FlagName.COMPILATION_CONFIG, {}).get("mode")
    others = {
        FlagName.COMPILATION_CONFIG: None
        if mode is None
        else str(mode).upper() not in ("0", "NONE"),
        FlagName.ENFORCE_EAGER: False if flags.get(FlagName.ENFORCE_EAGER) else None,
        FlagName.OPTIMIZATION_LEVEL: False
        if str(flags.get(FlagName.OPTIMIZATION_LEVEL)) == "0"
        else None,
    }
    for name, compiles in others.items():
        if None not in (is_wanted, compiles) and compiles != is_wanted:
            draft.faults.append(
                f"TORCH_COMPILE contradicts {draft.sources[name]}; unset one of them."
            )


def _speculation(config: dict[str, object], draft: Draft) -> dict[str, object]:
    config = dict(config)
    model = config.get("model")
    if isinstance(model, str):
        config["model"] = repo_on_main(model, "revision in SPECULATIVE_CONFIG")
    if "method" in config:
        source = f"method in {draft.sources[FlagName.SPECULATIVE_CONFIG]}"
        config["method"] = draft.read(
            draft.facts.flags[FlagName.SPEC_METHOD], config["method"], source
        )
    return config
