"""Make the old names in `moved.py` work. Each package's `__init__` imports this module."""

import functools
import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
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
    """An old module is the very same object as the new one, so `isinstance` and patches work."""

    def __init__(self, current: Any) -> None:
        self._current = current

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._current.name)

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        return self._current.loader.get_code(self._current.name)


class _LoaderWithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = functools.partial(_find_old_name, self.name)
        for old, new in _entries_of(self.name, MEMBERS).items():
            owner, member = old.split(".")
            _keep_member(getattr(module, owner), member, new)


def _find_old_name(module: str, name: str) -> Any:
    if new := _entries_of(module, NAMES).get(name):
        return pkgutil.resolve_name(new)
    if _became_a_package(module) and not name.startswith("__"):
        # `from package import submodule` asks for an attribute first, and must not find one here.
        is_submodule = importlib.util.find_spec(f"{module}.{name}") is not None
        if not is_submodule:
            return getattr(importlib.import_module(MODULES[module]), name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _keep_member(owner: Any, old: str, new: str) -> None:
    """`old` may be an attribute, a method, an enum member or a keyword of the constructor."""
    fields = getattr(owner, "__dataclass_fields__", {})
    if new in fields:
        setattr(owner, old, property(attrgetter(new)))
    elif hasattr(owner, new):
        setattr(owner, old, getattr(owner, new))
    if new in fields or not hasattr(owner, new):
        owner.__init__ = _taking_old_keyword(owner.__init__, old, new)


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
