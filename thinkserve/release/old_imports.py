"""Make the old names in `moved.py` work. Each package's `__init__` imports this module."""

import functools
import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from enum import Enum
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import CodeType, ModuleType
from typing import Any

from thinkserve.release.moved import MEMBERS, MODULES, NAMES


def _current(module: str) -> str:
    return MODULES.get(module, module)


def _became_a_package(module: str) -> bool:
    return _current(module).startswith(f"{module}.")


def _entries_of(module: str, table: dict[str, str]) -> dict[str, str]:
    entries = ((*old.split(":"), new) for old, new in table.items())
    return {name: new for home, name, new in entries if _current(home) == module}


_WITH_OLD_NAMES = {_current(old.partition(":")[0]) for old in (*NAMES, *MEMBERS)}


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in MODULES and not _became_a_package(name):
            current = importlib.util.find_spec(MODULES[name])
            return current and ModuleSpec(name, _AliasLoader(current), origin=current.origin)
        if name not in MODULES and name not in _WITH_OLD_NAMES:
            return None
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _LoaderWithOldNames(name, spec.origin)
        return spec


class _AliasLoader(Loader):
    """An old module is the very same object as the new one, so its state is not duplicated."""

    def __init__(self, current: Any) -> None:
        self._current = current

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        current, placeholder = importlib.import_module(self._current.name), ModuleType(spec.name)
        # Another thread may get the placeholder before `exec_module` has replaced it.
        vars(placeholder)["__getattr__"] = functools.partial(getattr, current)
        return placeholder

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = sys.modules[self._current.name]

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        return self._current.loader.get_code(self._current.name)


class _LoaderWithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = functools.partial(_find_old_name, self.name)
        for old, new in _entries_of(self.name, MEMBERS).items():
            class_name, member, *argument = old.split(".")
            owner = getattr(module, class_name)
            if argument:
                setattr(
                    owner, member, _taking_old_keyword(getattr(owner, member), argument[0], new)
                )
            else:
                _keep_member(owner, member, new)


def _find_old_name(module: str, name: str) -> Any:
    if new := _entries_of(module, NAMES).get(name):
        return pkgutil.resolve_name(new)
    if name == "__all__":  # For `from module import *`.
        defined = vars(importlib.import_module(_current(module)))
        return [each for each in (*defined, *_entries_of(module, NAMES)) if each[0] != "_"]
    if _became_a_package(module) and not name.startswith("__"):
        # `from package import submodule` asks for an attribute first, and must not find one here.
        is_submodule = importlib.util.find_spec(f"{module}.{name}") is not None
        if not is_submodule:
            return getattr(importlib.import_module(MODULES[module]), name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _keep_member(owner: Any, old: str, new: str) -> None:
    current = getattr(owner, new, None)
    if isinstance(current, Enum):
        setattr(owner, old, current)
        owner._member_map_[old] = current  # For a lookup by name.
    else:
        setattr(owner, old, current if callable(current) else property(attrgetter(new)))


def _taking_old_keyword(function: Callable[..., Any], old: str, new: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if old in kwargs:
            kwargs[new] = kwargs.pop(old)
        return function(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    # Serve awaits a deployment's constructor only if it is declared async.
    return functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)


sys.meta_path.insert(0, _Finder())
