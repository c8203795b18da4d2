"""Which vLLM a worker's image holds, and so which settings and hosts suit it.

The image itself is not read: it may be private, or not pushed yet.
"""

import argparse
import re
from dataclasses import dataclass

from vllm_worker.vllm_facts.facts import Facts, image_facts
from vllm_worker.vllm_facts.images import (
    BASE_IMAGES,
    DEFAULT_RELEASE,
    base_image,
    numbers_of,
    release_of,
)

# As in `you/worker:1-vllm0.36`. Only the tag counts, since the name may hold "vllm" too.
_RELEASE_IN_TAG = re.compile(r":[^/@]*vllm[-_]?v?(0\.\d+)[^/]*$", re.IGNORECASE)


@dataclass(frozen=True)
class ImageContents:
    release: str
    cuda: str
    facts: Facts
    is_assumed: bool  # neither --vllm nor the image's tag names the release

    def warnings(self) -> list[str]:
        described = release_of(self.facts.vllm_version)
        if self.release not in BASE_IMAGES:
            return [
                f"vLLM {self.release} is untested with this worker. Its settings, models and "
                f"CUDA version are taken to be those of {described}."
            ]
        if self.release != described:
            return [f"The settings and the model are checked against vLLM {described}."]
        return []


def image_contents(release: str | None, image: str = "") -> ImageContents:
    """`release` is what --vllm names. Without it, the image's tag or the default decides."""
    in_tag = _RELEASE_IN_TAG.search(image)
    named = release or (in_tag[1] if in_tag else None)
    release = named or DEFAULT_RELEASE
    return ImageContents(release, base_image(release).cuda, image_facts(release), not named)


def checked_release(text: str) -> str:
    """It takes what the Dockerfile's VLLM_VERSION takes."""
    if not re.fullmatch(r"v?\d+\.\d+(\.[\w.]+)?", text, re.ASCII):
        raise ValueError("must look like 0.36 or v0.36.0")
    release = release_of(text)
    if numbers_of(release) < numbers_of(DEFAULT_RELEASE):
        raise ValueError(f"must be {DEFAULT_RELEASE} or later")
    return release


def release_option(text: str) -> str:
    try:
        return checked_release(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
