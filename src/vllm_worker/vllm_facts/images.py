"""What vLLM's official images are built with, by release.

The values are CUDA_VERSION and PYTHON_VERSION in docker/Dockerfile of each release's source.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class BaseImage:
    # NVIDIA's container runtime refuses an image on most hosts whose driver has an older CUDA,
    # even by a minor version (NVIDIA_REQUIRE_CUDA). The worker then never runs to say why.
    cuda: str
    python: str


BASE_IMAGES = {
    "0.32": BaseImage(cuda="13.0", python="3.12"),
    "0.33": BaseImage(cuda="13.0", python="3.12"),
    "0.34": BaseImage(cuda="13.0", python="3.12"),
    "0.35": BaseImage(cuda="13.2", python="3.14"),
    "0.36": BaseImage(cuda="13.2", python="3.14"),
}
DEFAULT_RELEASE = "0.32"  # the Dockerfile's VLLM_VERSION
NEWEST_RELEASE = list(BASE_IMAGES)[-1]


def release_of(version: str) -> str:
    """The first two numbers of a version or a tag: `v0.36.0` gives `0.36`."""
    return ".".join(version.removeprefix("v").split(".")[:2])


def numbers_of(version: str) -> tuple[int, ...]:
    """For comparing versions: as text, 13.10 would come before 13.2."""
    return tuple(int(part) for part in version.split(".") if part.isdecimal())


def base_image(version: str) -> BaseImage:
    """For a release that the table lacks, the newest image is the best guess."""
    return BASE_IMAGES.get(release_of(version), BASE_IMAGES[NEWEST_RELEASE])
