"""Replays the Dockerfile without Docker.

This machine's file system, under an overlay in a private mount namespace, stands in for vLLM's
image. Steps run chrooted there at their real paths, and all that they write lands in `layers`.
"""

import contextlib
import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from string import Template

from dockerfile_parse import DockerfileParser

from tests.packaging.support import installer_environment, output_of

_MOUNT = r"""
set -e
mount -t tmpfs layers "$0" && cd "$0" && mkdir root
count=0
for lower in "$@"; do
    count=$((count + 1))
    mkdir -p "upper/$count" "work/$count" "root$lower"
    options="lowerdir=$lower,upperdir=upper/$count,workdir=work/$count"
    mount -t overlay -o "$options" layer "root$lower"
done
for system in proc sys dev; do mount --rbind "/$system" "root/$system"; done
for file in /etc/hosts /etc/resolv.conf; do cp --remove-destination "$file" "root$file"; done
echo mounted
read -r until_stdin_closes
"""
# A container's own network, with loopback only, and an empty volume that cannot be written.
_ISOLATE = r"""
set -e
python3 -c 'import fcntl, socket, struct
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))'
mkdir -p "$0" && mount -t tmpfs -o ro volume "$0"
exec "$@"
"""


class Image:
    def __init__(self, holder: int, mount_point: Path) -> None:
        self._enter = ("nsenter", f"--target={holder}", "--mount")
        self._root = mount_point / "root"
        self.root = Path(f"/proc/{holder}/root{self._root}")
        self.layers = self.root.with_name("upper")
        self.workdir = "/"
        # The base image's own.
        self.entrypoint, self.cmd = ["vllm", "serve"], []
        self.env: dict[str, str] = {}
        self._base_env = {
            **installer_environment(HOME="/home/replay", XDG_CACHE_HOME=None, TMPDIR=None),
            "PATH": f"{sys.prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        }
        for name in [name for name in self._base_env if name.startswith(("HF_", "HUGGINGFACE_"))]:
            del self._base_env[name]
        del self._base_env["BASE_PATH"]

    def path(self, path: str | Path) -> Path:
        return self.root / Path(self.workdir, path).relative_to("/")

    def run(self, *command: object, before: tuple[str, ...] = (), **variables: str) -> str:
        chroot = ("chroot", self._root, "env", f"--chdir={self.workdir}")
        environment = self._base_env | self.env | variables
        return output_of(*self._enter, *before, *chroot, *command, env=environment)

    def start_offline(self, *arguments: str, volume: str) -> str:
        isolated = ("unshare", "--mount", "--net", "sh", "-c", _ISOLATE, f"{self._root}{volume}")
        return self.run(*self.entrypoint, *self.cmd, *arguments, before=isolated)

    def build(
        self,
        context: Path,
        arguments: Mapping[str, str],
        secrets: Mapping[str, str],
        **network: str,
    ) -> str:
        """Run each instruction in turn, and return the log. `network` is seen by RUN only."""
        with (context / "Dockerfile").open("rb") as dockerfile:
            steps = DockerfileParser(fileobj=dockerfile).structure
        declared: dict[str, str] = {}
        log = ""
        for step in steps:
            value = step["value"]
            match step["instruction"]:
                case "ARG":
                    name, _, default = shlex.split(value)[0].partition("=")
                    declared[name] = arguments.get(name, default)
                case "FROM":
                    declared = {}
                case "ENV":
                    for name, _, text in (pair.partition("=") for pair in shlex.split(value)):
                        self.env[name] = Template(text).substitute(declared | self.env)
                case "WORKDIR":
                    self.workdir = value
                    self.path(".").mkdir(parents=True, exist_ok=True)
                case "COPY":
                    self._copy(context, *value.split())
                case "RUN":
                    with self._secret_mounted(value, secrets) as command:
                        log += self.run("sh", "-c", command, **(declared | self.env | network))
                case "ENTRYPOINT":
                    self.entrypoint = json.loads(value)
                case "CMD":
                    self.cmd = json.loads(value)
                case other:
                    assert other == "COMMENT", f"the replay does not know {other}"
        assert arguments.keys() <= declared.keys()
        return log

    def _copy(self, context: Path, *paths: str) -> None:
        allowed = (context / ".dockerignore").read_text().splitlines()
        target = self.path(paths[-1])
        target.mkdir(parents=True, exist_ok=True)
        for source in paths[:-1]:
            assert f"!{Path(source).parts[0]}" in allowed, f".dockerignore hides {source}"
            if (context / source).is_dir():
                shutil.copytree(context / source, target, dirs_exist_ok=True)
            else:
                shutil.copy(context / source, target)

    @contextlib.contextmanager
    def _secret_mounted(self, run: str, secrets: Mapping[str, str]) -> Iterator[str]:
        option, _, command = run.partition(" ")
        name = option.removeprefix("--mount=type=secret,id=")
        if name == option:
            yield run
            return
        file = self.path(f"/run/secrets/{name}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(secrets[name])
        yield command
        file.unlink()


@contextlib.contextmanager
def base_image(mount_point: Path) -> Iterator[Image]:
    # An overlay does not show what is mounted below its lower folder.
    pythons = sorted({sys.base_prefix, sys.prefix})
    elsewhere = [path for path in pythons if Path(path).stat().st_dev != Path("/").stat().st_dev]
    command = ["unshare", "--mount", "sh", "-c", _MOUNT, mount_point, "/", *elsewhere]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield Image(holder.pid, mount_point)


def can_mount() -> bool:
    if not all(map(shutil.which, ("unshare", "nsenter", "chroot"))):
        return False
    return (
        subprocess.run(["unshare", "--mount", "--net", "true"], capture_output=True).returncode == 0
    )
