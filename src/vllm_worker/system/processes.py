"""This worker's child processes: none may outlive it."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from typing import NoReturn

import psutil

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def tie_forks_to_parent() -> None:
    """Make every later fork end with its parent, even one that is killed outright."""
    from_main_thread = False

    def before() -> None:
        nonlocal from_main_thread
        from_main_thread = threading.current_thread() is threading.main_thread()

    def in_child() -> None:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        # The kernel's "parent" is the forking thread, and other threads may end early.
        if from_main_thread:
            die_with_parent()

    os.register_at_fork(before=before, after_in_child=in_child)


def keep_connections_from_forks() -> None:
    """A fork's copy of a socket keeps the connection open after this process has closed it.

    Not for HTTP mode, whose lobby is a fork that needs the listeners.
    """
    owner = os.getpid()

    def in_child() -> None:
        if os.getppid() != owner:
            return
        # Replaced rather than closed: inherited objects still own these numbers.
        with open(os.devnull) as nothing:
            for connection in psutil.Process().net_connections("tcp"):
                if connection.fd > 2:  # the standard streams are meant to be shared
                    os.dup2(nothing.fileno(), connection.fd, inheritable=False)

    os.register_at_fork(after_in_child=in_child)


class NewProcesses:
    """The child processes started from now on, and their descendants. Earlier ones are left out."""

    def __init__(self) -> None:
        self._earlier = set(psutil.Process().children())
        self._roots: set[psutil.Process] | None = None

    def seal(self) -> None:
        """Children made after this do not count."""
        self._roots = self._current_roots()

    def pids(self) -> list[int]:
        return [process.pid for process in self._members()]

    def any_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return any(member.status() == psutil.STATUS_STOPPED for member in self._members())
        return False

    def kill(self) -> None:
        _kill(self._members())

    def _current_roots(self) -> set[psutil.Process]:
        if self._roots is not None:
            return self._roots
        return set(psutil.Process().children()) - self._earlier

    def _members(self) -> list[psutil.Process]:
        members = []
        for root in self._current_roots():
            with contextlib.suppress(psutil.NoSuchProcess):
                members += [root, *root.children(recursive=True)]
        return [member for member in members if not _cleans_up(member)]


def _kill(doomed: list[psutil.Process]) -> None:
    for child in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    # A GPU's memory is free only once its process is gone.
    deadline = time.monotonic() + 2
    while any(map(_is_running, doomed)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _cleans_up(process: psutil.Process) -> bool:
    """Python's resource tracker frees the others' shared memory, then ends by itself."""
    try:
        return any("multiprocessing.resource_tracker" in word for word in process.cmdline())
    except psutil.Error:
        return False


def _is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def exit_now(status: int) -> NoReturn:
    """Exit without a normal shutdown, which vLLM's threads can hold up for good."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            stream.flush()
    # vLLM would report the children's deaths as a crash.
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    _kill([child for child in psutil.Process().children(recursive=True) if not _cleans_up(child)])
    for child in psutil.Process().children():
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child.pid, os.WNOHANG)
    os._exit(status)


def process_age() -> float:
    """Seconds since this process was created, the interpreter's own start included."""
    if sys.platform != "linux":
        return float(time.time() - psutil.Process().create_time())
    # psutil's figure rests on a boot time that is rounded to the second.
    with open("/proc/self/stat") as stat:
        ticks = int(stat.read().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def process_mark(pid: int | None = None) -> str:
    """An id for a process that is unique across the machines and containers that share a disk."""
    return f"{_process_space() or '?'} {pid or os.getpid()}"


def has_ended(mark: str) -> bool:
    """Whether the marked process has surely ended. Only one in this container can be checked."""
    space, _, pid = mark.rpartition(" ")
    if not space or space != _process_space() or not pid.isdecimal():
        return False
    try:
        return not _is_running(psutil.Process(int(pid)))
    except psutil.NoSuchProcess:
        return True


def _process_space() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()}-{os.uname().nodename}-{os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""
