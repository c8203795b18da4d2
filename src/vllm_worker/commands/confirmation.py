"""Asks before a command changes an endpoint."""

import sys


def is_confirmed(yes: bool) -> bool:
    if yes:
        return True
    if sys.stdin.isatty():
        print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return True
    print("Nothing was changed. --yes goes ahead without asking.", file=sys.stderr)
    return False
