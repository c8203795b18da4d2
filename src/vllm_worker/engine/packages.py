"""Packages that some models need, and that vLLM's wheel does not bring."""

from collections.abc import Iterable

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.facts import Facts
from vllm_worker.flag_names import FlagName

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
