"""The flags of `vllm-worker deploy`, and the request that they make."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_worker.client.deployment import DeployRequest
from vllm_worker.client.endpoint_file import read_endpoint_file
from vllm_worker.client.endpoint_spec import EndpointSpec, spec_from
from vllm_worker.system import environment
from vllm_worker.vllm_facts.images import DEFAULT_RELEASE, NEWEST_RELEASE

PENDING = 3  # argparse exits with 2
_EXAMPLES = f"""examples:
  vllm-worker deploy --file endpoint.yaml
  vllm-worker deploy Qwen/Qwen3-8B --image you/vllm-worker:1 --name qwen
  vllm-worker deploy --name qwen --max-workers 5 --env MAX_MODEL_LEN=16384 --yes

With --file, the endpoint becomes equal to the file. With flags, only what they name changes.
The key comes from RUNPOD_API_KEY. --dry-run exits with 0 if nothing would change, and with
{PENDING} if something would."""
# Each flag's key in the file, the word for its value, and its help.
_FLAGS = {
    "--name": ("name", "NAME", "the endpoint's name"),
    "--image": ("image", "IMAGE", "the worker's image, as you pushed it"),
    "--volume": ("volume", "ID", "a network volume to attach"),
    "--min-workers": ("workers.min", "N", "always on, and always billed (default: 0)"),
    "--max-workers": ("workers.max", "N", "default: 3"),
    "--idle-timeout": ("workers.idle_timeout", "S", "until a worker stops (default: 10)"),
    "--gpus": ("gpu.count", "N", "GPUs for each worker (default: as planned)"),
    "--disk": ("disk", "GB", "the container disk (default: as planned)"),
    "--vllm": (
        "vllm",
        "RELEASE",
        "the VLLM_VERSION that the image was built with "
        f"(default: from a tag such as 1-vllm{NEWEST_RELEASE}, or else {DEFAULT_RELEASE})",
    ),
    "--cuda": ("gpu.min_cuda", "VERSION", "a host's oldest CUDA version (default: vLLM's)"),
    "--registry": ("registry", "ID", "RunPod's credential for a private image"),
}
_KEYS = {"model", "load_balancer", "gpu.pools", *(key for key, _, _ in _FLAGS.values())}


def parse_options(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="vllm-worker deploy",
        description="Check a model, then create its endpoint, or update the one of that name.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("model", nargs="?", help="what MODEL_NAME takes: a Hub id, a bucket or a folder")
    add("--file", "-f", type=Path, help="the endpoint's description, in place of the other flags")
    add("--yes", "-y", action="store_true", help="go ahead without asking")
    add("--dry-run", action="store_true", help="only show what would change")
    add("--json", action="store_true", help="print the outcome as JSON")
    for flag, (key, word, meaning) in _FLAGS.items():
        add(flag, dest=key, metavar=word, help=meaning)
    add(
        "--env",
        "-e",
        type=_variable,
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="a variable for the endpoint; with no value, that of this shell",
    )
    add("--unset", action="append", default=[], metavar="NAME", help="remove a variable")
    add("--load-balancer", action="store_true", default=None, help="serve HTTP, with no queue")
    add("--pool", dest="gpu.pools", action="append", metavar="POOL", help="default: as planned")
    options = parser.parse_args(argv)
    if options.file and (_named_by(options) or options.env or options.unset):
        parser.error("with --file, the file describes the whole endpoint: change it there")
    if not (options.file or options.name):
        parser.error("give --file or --name")
    return options


def _named_by(options: argparse.Namespace) -> dict[str, Any]:
    return {
        key: value for key, value in vars(options).items() if key in _KEYS and value is not None
    }


def given_spec(options: argparse.Namespace) -> EndpointSpec:
    if options.file:
        return read_endpoint_file(options.file)
    fields: dict[str, Any] = {"env": dict(options.env)}
    for key, value in _named_by(options).items():
        part, _, name = key.rpartition(".")
        (fields.setdefault(part, {}) if part else fields)[name] = value
    return spec_from(fields, "The flags")


def request_for(
    options: argparse.Namespace, given: EndpointSpec, current: EndpointSpec | None
) -> DeployRequest:
    named = set()
    spec = (given if options.file or current is None else current).model_copy(deep=True)
    for key, value in given.model_dump(exclude_unset=True).items():
        named |= {f"{key}.{name}" for name in value} if isinstance(value, Mapping) else {key}
        old = getattr(spec, key)
        if isinstance(value, Mapping):
            value = old | value if key == "env" else old.model_copy(update=value)
        setattr(spec, key, value)
    for name in options.unset:
        spec.env.pop(name, None)
        named.add(f"unset.{name}")
    if current is None:
        named.add("new")
    return DeployRequest(spec, frozenset(named), is_whole=bool(options.file))


def _variable(text: str) -> tuple[str, str]:
    """An error quotes nothing, as the text may be a secret."""
    name, has_value, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise argparse.ArgumentTypeError("must be NAME=VALUE")
    if not has_value and name not in environment.read():
        raise argparse.ArgumentTypeError("must be NAME=VALUE, or name a variable of this shell")
    return name, value if has_value else environment.read()[name]
