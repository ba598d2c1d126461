"""How twofold changes another project's methods, without importing that project itself."""

import functools
import importlib.util
import sys
import warnings
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def extends(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` by the decorated function, whose first argument is the original."""

    def install(function: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        method = functools.wraps(original)(lambda *args, **kw: function(original, *args, **kw))
        setattr(owner, name, method)

    return install


def load_after_import(integrations: dict[str, str]) -> None:
    """Imports each value, a module of ours, as soon as the module that is its key is imported."""
    finder = _AfterImport(integrations)
    sys.meta_path.insert(0, finder)
    for name in [name for name in integrations if name in sys.modules]:
        finder.integrate(name)


class _AfterImport(MetaPathFinder):
    """Lets the usual finders find a module, and loads its integration once it has run."""

    def __init__(self, integrations: dict[str, str]) -> None:
        self._integrations = integrations
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in self._integrations or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    self.integrate(name)

            vars(spec.loader)["exec_module"] = exec_module
        return spec

    def integrate(self, name: str) -> None:
        try:
            importlib.import_module(self._integrations[name])
        except (ImportError, AttributeError) as error:  # The project must still work without us.
            warnings.warn(f"twofold's layers do not work with this {name}: {error}", stacklevel=2)
