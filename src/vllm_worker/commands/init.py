"""`vllm-worker init`: writes a folder from which an image and an endpoint are made."""

import argparse
import json
import re
import shlex
from pathlib import Path
from string import Template

from vllm_worker.client.endpoint_spec import invalid_option
from vllm_worker.image import wheel
from vllm_worker.vllm_facts.images import DEFAULT_RELEASE

_TEMPLATES = Path(wheel.__file__).with_name("project")
_FILES = ("handler.py", "test_handler.py", "requirements.txt", "Dockerfile", "endpoint.yaml")
_WHEEL_FOLDER = ".vllm-worker"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-worker init",
        description="Write a handler, its test, a Dockerfile and an endpoint's file. "
        "Files that exist are kept.",
        epilog="example: vllm-worker init chat --image you/chat:1",
    )
    parser.add_argument("folder", type=Path, help="the endpoint gets its name")
    parser.add_argument("--model", default="Qwen/Qwen3-8B", help="default: %(default)s")
    parser.add_argument("--image", type=_image, help="what you will push (default: you/NAME:1)")
    parser.add_argument("--base", type=_image, help="an image of the worker to build on")
    options = parser.parse_args(argv)
    name = options.folder.resolve().name
    in_image = "-".join(re.findall(r"[a-z0-9]+", name.lower())) or "worker"
    image = options.image or f"you/{in_image}:1"
    values = {"name": _as_yaml(name), "model": _as_yaml(options.model), "image": _as_yaml(image)}
    from_wheel = _filled("worker", {"release": DEFAULT_RELEASE})
    values["worker"] = f"FROM {options.base}\n" if options.base else from_wheel.removesuffix("\n")
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        for file in (*_FILES, ".dockerignore", ".gitignore"):
            _write_new(options.folder / file, _filled(file.removeprefix("."), values))
        if _WHEEL_FOLDER.encode() in (options.folder / "Dockerfile").read_bytes():
            _renew_wheel(options.folder / _WHEEL_FOLDER)
    except OSError as error:
        message = f"{error.filename} cannot be written: {error.strerror}."
        raise invalid_option(message, "Name another folder.") from None
    print(
        f"\nNext, in {options.folder}, with your own registry name in endpoint.yaml:\n"
        f"  docker build --platform linux/amd64 -t {image} . && docker push {image}\n"
        "  vllm-worker deploy --file endpoint.yaml\n"
        f"  vllm-worker check {shlex.quote(name)}"
    )
    return 0


def _image(text: str) -> str:
    if not re.fullmatch(r"\w[\w.:/@-]*", text, re.ASCII):
        raise argparse.ArgumentTypeError("must look like you/chat:1")
    return text


def _as_yaml(text: str) -> str:
    is_plain = re.fullmatch(r"[\w/][\w./:@-]*\w", text, re.ASCII) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=False)


def _filled(template: str, values: dict[str, str]) -> str:
    return Template((_TEMPLATES / f"{template}.template").read_text()).substitute(values)


def _write_new(path: Path, text: str) -> None:
    if path.exists():
        print(f"kept  {path}")
    else:
        path.write_text(text, encoding="utf-8", newline="\n")
        print(f"wrote {path}")


def _renew_wheel(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for older in folder.glob("vllm_worker-*.whl"):
        older.unlink()
    wheel.write_wheel(folder / wheel.WHEEL_NAME)
    print(f"wrote {folder / wheel.WHEEL_NAME}")
