"""The one function through which the engine replaces a name in another package."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Never

from vllm_worker.engine.patches import missing_names
from vllm_worker.engine.patches.import_hooks import after_import, module_exists
from vllm_worker.engine.patches.rows import Name, Patch, Purpose, Replaced
from vllm_worker.engine.patches.table import PATCHES
from vllm_worker.engine.versions import is_tested, release_of, vllm_version

# Takes what a name stands for now, whatever its type, and returns what it shall stand for.
Maker = Callable[[Never], object]

_ABSENT = object()


class Replacement(contextlib.ExitStack):
    """True if the patch is on. In a `with` statement, it is undone at the end of the block."""

    is_on = False

    def __bool__(self) -> bool:
        return self.is_on


def replace(
    patch_id: str,
    makers: Mapping[str, Maker] = {},
    *,
    on: Mapping[str, object] = {},
    at_import: bool = False,
) -> Replacement:
    """Applies one patch of the table, either whole or not at all.

    `makers` has an entry for each name that the patch replaces, under the part of its path that
    follows the colon. `on` gives live objects by the names of their classes: such an object is
    then checked and changed, and its class is not. With `at_import`, a module that is not loaded
    yet is patched when something else imports it.

    If a name is missing, nothing is replaced, and `missing_names.note` decides what follows.
    """
    patch = PATCHES[patch_id]
    listed = {name.attribute for name in patch.names if isinstance(name, Replaced)}
    if listed != makers.keys():
        raise LookupError(f"For {patch_id}, the table lists {sorted(listed)}, not {sorted(makers)}")
    replacement = Replacement()
    if patch.purpose is Purpose.SPEED and not is_tested(vllm_version()):
        return replacement
    replacement.is_on = True
    names = [name for name in patch.names if name.is_in(release_of(vllm_version()))]
    apply = functools.partial(_apply, patch, makers, on, replacement)
    if not at_import:
        apply(names)
        return replacement
    # A module that was renamed is never imported, so waiting for it would hide the loss.
    lost = [name for name in names if not module_exists(name.module)]
    if lost:
        _give_up(patch, lost[0], replacement)
        return replacement
    for module in dict.fromkeys(name.module for name in names):
        in_module = [name for name in names if name.module == module]
        after_import(module, functools.partial(apply, in_module))
    return replacement


def _apply(
    patch: Patch,
    makers: Mapping[str, Callable[..., object]],
    live: Mapping[str, object],
    replacement: Replacement,
    names: Sequence[Name],
) -> None:
    if not replacement.is_on:  # a name in another of the patch's modules was missing
        return
    places = [(name, *_place_of(name, live)) for name in names]
    for name, owner, attribute in places:
        if owner is _ABSENT or not hasattr(owner, attribute):
            _give_up(patch, name, replacement)
            return
    changes = [
        (owner, attribute, makers[name.attribute](getattr(owner, attribute)))
        for name, owner, attribute in places
        if isinstance(name, Replaced)
    ]
    for owner, attribute, value in changes:
        replacement.callback(_assign(owner, attribute, value))


def _give_up(patch: Patch, name: Name, replacement: Replacement) -> None:
    replacement.is_on = False
    replacement.close()
    missing_names.note(patch, name)


def _place_of(name: Name, live: Mapping[str, object]) -> tuple[object, str]:
    """The object that should have the last part of the name, and that part."""
    *steps, attribute = name.attribute.split(".")
    if steps and steps[0] in live:
        owner = live[steps.pop(0)]
    elif module_exists(name.module):
        owner = importlib.import_module(name.module)
    else:
        owner = _ABSENT
    for step in steps:
        owner = getattr(owner, step, _ABSENT)
    return owner, attribute


def _assign(owner: object, attribute: str, value: object) -> Callable[[], None]:
    """Returns the function that undoes the assignment."""
    is_static = isinstance(inspect.getattr_static(owner, attribute, None), staticmethod)
    if is_static and isinstance(owner, type) and callable(value):
        value = staticmethod(value)
    own = getattr(owner, "__dict__", {}).get(attribute, _ABSENT)
    setattr(owner, attribute, value)
    if own is _ABSENT:  # the owner had it from its class, or from a base class
        return lambda: delattr(owner, attribute)
    return lambda: setattr(owner, attribute, own)
