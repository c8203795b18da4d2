"""Checks that the packages and the quantisation method that a model needs are installed."""

import sys
from collections.abc import Iterable, Mapping

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName

QUANTIZATION_PLUGINS = {"bitsandbytes": "vllm-bnb-plugin"}


def package_missing(problem: str, package: str) -> WorkerError:
    hint = f"Install {package} where the worker runs (`pip install {package}`)"
    hint += ", or use the worker's image, which has it." if _is_in_image(package) else "."
    return WorkerError(Code.PACKAGE_MISSING, problem, hint, Blame.DEPLOYMENT)


def _is_in_image(package: str) -> bool:
    return package in (*QUANTIZATION_PLUGINS, *QUANTIZATION_PLUGINS.values())


def check_quantization_plugins(methods: Iterable[object], facts: Facts) -> None:
    for method in (str(method).lower() for method in methods):
        if (
            method in QUANTIZATION_PLUGINS
            and method not in facts.flags[FlagName.QUANTIZATION].choices
        ):
            package = QUANTIZATION_PLUGINS[method]
            problem = f"vLLM runs {method} models through {package}, which is not installed."
            raise package_missing(problem, package)


def check_quantization(stored: Mapping[str, object], asked: str | None, facts: Facts) -> None:
    """`stored` is a model's quantization_config, and `asked` the owner's QUANTIZATION."""
    choices = facts.flags[FlagName.QUANTIZATION].choices
    if asked and asked not in choices and not _may_be_added(choices):
        problem = f"QUANTIZATION is {asked}, which vLLM {facts.vllm_version} does not have."
        hint = f"Unset it to go by the model's config, or set one of: {', '.join(choices)}."
        raise WorkerError(Code.INVALID_SETTINGS, problem, hint, Blame.DEPLOYMENT)
    method = str(stored.get("quant_method") or "").lower()
    known = {name.replace("_", "-") for name in (*choices, *facts.stored_quantizations)}
    if not method or method.replace("_", "-") in known or asked in facts.universal_quantizations:
        return
    # vLLM goes by these keys of NVIDIA's ModelOpt, and not by the name.
    if stored.keys() & {"quant_algo", "producer", "quantization"} or _may_be_added(choices):
        return
    problem = f"The model is quantised with {method}, which vLLM {facts.vllm_version} cannot read."
    hint = "Use the original model, or a copy of it in a format such as AWQ, GPTQ or FP8."
    raise WorkerError(Code.UNSUPPORTED_ARCHITECTURE, problem, hint, Blame.DEPLOYMENT)


def _may_be_added(known: Iterable[str]) -> bool:
    """Whether the owner's handler or a plugin may add a method that the stored facts lack."""
    from importlib.metadata import entry_points  # slow, so only on the way to a refusal

    registry = sys.modules.get("vllm.model_executor.layers.quantization")
    if set(getattr(registry, "QUANTIZATION_METHODS", ())) - {*known, *QUANTIZATION_PLUGINS}:
        return True
    plugins = entry_points(group="vllm.general_plugins")
    return any(plugin.dist and not plugin.dist.name.startswith("vllm") for plugin in plugins)
