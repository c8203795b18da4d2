"""Runs code around the import of a module, without causing that import."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

Hook = Callable[[ModuleType], contextlib.AbstractContextManager[None]]


def around_import(name: str, hook: Hook) -> None:
    """The module's code runs inside the hook's `with` block, unless it is already loaded."""
    if name not in sys.modules:
        sys.meta_path.insert(0, _Finder(name, hook))


def patch_module(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Now if the module is loaded, and otherwise as soon as it is."""

    @contextlib.contextmanager
    def after(module: ModuleType) -> Iterator[None]:
        yield
        patch(module)

    if name in sys.modules:
        patch(sys.modules[name])
    around_import(name, after)


def after_import(name: str, action: Callable[[], None]) -> None:
    """Runs the action now if the module is loaded, and otherwise as soon as it is."""
    patch_module(name, lambda _: action())


def module_exists(name: str) -> bool:
    """Unlike `importlib.util.find_spec`, this does not import the packages above the module."""
    if name in sys.modules:
        return True
    package, *parts = name.split(".")
    spec = importlib.util.find_spec(package)
    for part in parts:
        folders = spec.submodule_search_locations if spec else None
        # The folder's own finder knows namespace packages without asking for their parent.
        finders = filter(None, map(pkgutil.get_importer, folders or ()))
        spec = next(filter(None, (finder.find_spec(part) for finder in finders)), None)
    return spec is not None


def defer_import(name: str, function: str, *, by: str) -> None:
    """The module `by` imports `name` for one function. This delays that until the first call."""

    @contextlib.contextmanager
    def with_stand_in(_: ModuleType) -> Iterator[None]:
        stand_in = _StandIn(name, function)
        sys.modules.setdefault(name, stand_in)
        try:
            yield
        finally:
            stand_in.step_aside()

    around_import(by, with_stand_in)


class _StandIn(ModuleType):
    def __init__(self, name: str, function: str) -> None:
        super().__init__(name)
        self._function = function

    def step_aside(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("__"):  # the import statement itself asks for these
            raise AttributeError(attribute)
        if attribute == self._function:
            return lambda *args, **options: getattr(self._real(), attribute)(*args, **options)
        return getattr(self._real(), attribute)

    def _real(self) -> ModuleType:
        self.step_aside()
        return importlib.import_module(self.__name__)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, hook: Hook) -> None:
        self._name, self._hook = name, hook

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None:
            return None
        if not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            raise ImportError(f"{name} is not a Python source file, so it cannot be patched")
        # Python asks no further finder, so this one runs the other hooks of the module too.
        hooks = [f._hook for f in sys.meta_path if isinstance(f, _Finder) and f._name == name]
        spec.loader = _HookedLoader(name, spec.loader.path, hooks)
        return spec


class _HookedLoader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, hooks: Sequence[Hook]) -> None:
        super().__init__(name, path)
        self._hooks = hooks

    def exec_module(self, module: ModuleType) -> None:
        with contextlib.ExitStack() as entered:
            for hook in reversed(self._hooks):
                entered.enter_context(hook(module))
            super().exec_module(module)
