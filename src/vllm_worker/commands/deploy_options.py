"""The flags of `vllm-worker deploy`."""

import argparse
import re

from vllm_worker.client.image_contents import release_option
from vllm_worker.system import environment
from vllm_worker.vllm_facts.images import DEFAULT_RELEASE, NEWEST_RELEASE

_EXAMPLES = """examples:
  vllm-worker deploy Qwen/Qwen3-8B --image you/vllm-worker:1 --name qwen
  vllm-worker deploy Qwen/Qwen3-8B --image you/vllm-worker:1 --name qwen \\
      --volume abc123 --max-workers 5 --env MAX_MODEL_LEN=16384 --yes

The key comes from RUNPOD_API_KEY. The worker's variables in this shell go to the endpoint."""


def parse_options(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="vllm-worker deploy",
        description="Check a model, then create its endpoint, or update the one of that name.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "model",
        type=_text,
        help="what MODEL_NAME takes: a Hub id, a bucket, a folder on the volume",
    )
    add("--image", type=_text, required=True, help="the worker's image, as you pushed it")
    add("--name", type=_text, required=True, help="the endpoint's name")
    add("--yes", "-y", action="store_true", help="go ahead without asking")
    add("--volume", type=_text, metavar="ID", help="a network volume to attach")
    add("--min-workers", type=_count, metavar="N", help="always on, and always billed (default: 0)")
    add("--max-workers", type=_count, metavar="N", help="default: 3")
    add("--idle-timeout", type=_positive, metavar="S", help="until a worker stops (default: 10)")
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
    add("--load-balancer", action="store_true", help="serve HTTP directly, with no queue")
    add(
        "--pool",
        action="append",
        type=str.upper,
        help="a GPU pool (default: the cheapest that fit)",
    )
    add("--gpus", type=_positive, metavar="N", help="GPUs for each worker (default: as planned)")
    add("--disk", type=_positive, metavar="GB", help="the container disk (default: as planned)")
    add(
        "--vllm",
        type=release_option,
        metavar="RELEASE",
        help="the VLLM_VERSION that the image was built with "
        f"(default: from a tag such as 1-vllm{NEWEST_RELEASE}, or else {DEFAULT_RELEASE})",
    )
    add(
        "--cuda",
        type=_version,
        metavar="VERSION",
        help="the oldest CUDA version that a host may have (default: what that vLLM needs)",
    )
    add("--registry", type=_text, metavar="ID", help="RunPod's credential for a private image")
    return parser.parse_args(argv)


def _text(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise argparse.ArgumentTypeError("must be one line of text")
    return text.strip()


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("must be a whole number")
    return int(text)


def _positive(text: str) -> int:
    if not _count(text):
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _version(text: str) -> str:
    if not re.fullmatch(r"\d+\.\d+", text):
        raise argparse.ArgumentTypeError("must look like 13.0")
    return text


def _variable(text: str) -> tuple[str, str]:
    """An error quotes nothing, as the text may be a secret."""
    name, has_value, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise argparse.ArgumentTypeError("must be NAME=VALUE")
    if not has_value and name not in environment.read():
        raise argparse.ArgumentTypeError("must be NAME=VALUE, or name a variable of this shell")
    return name, value if has_value else environment.read()[name]
