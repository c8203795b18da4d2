"""Packs this installed copy of the worker into a wheel, so that an image can be built from it."""

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

from vllm_worker import __version__

_PACKAGE = Path(__file__).parents[1]
_INFO = f"vllm_worker-{__version__}.dist-info"
_WHEEL = "Wheel-Version: 1.0\nGenerator: vllm-worker\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
WHEEL_NAME = f"vllm_worker-{__version__}-py3-none-any.whl"


def write_wheel(target: Path) -> None:
    """The same copy always gives the same bytes, so git and Docker's cache see no change."""
    own = metadata.distribution("vllm-worker")
    files = {
        file.relative_to(_PACKAGE.parent).as_posix(): file.read_bytes()
        for file in sorted(_PACKAGE.rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts
    }
    lines = ["Metadata-Version: 2.1", "Name: vllm-worker", f"Version: {__version__}"]
    lines += [f"Requires-Dist: {line}" for line in own.requires or () if "extra ==" not in line]
    texts = {"METADATA": "\n".join(lines) + "\n", "WHEEL": _WHEEL}
    for name in ("entry_points.txt", "licenses/LICENSE"):
        texts[name] = own.read_text(name) or ""
    files |= {f"{_INFO}/{name}": text.encode() for name, text in texts.items() if text}
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{_INFO}/RECORD"] = "".join([*record, f"{_INFO}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(target, "w") as wheel:
        for name, data in files.items():
            wheel.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
