"""A module for each outside project. Importing twofold imports none of those projects.

Two need no import by the user: they are loaded as soon as their project is.
"""

import importlib
import importlib.util
import sys
import warnings
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_AUTOMATIC = {
    "peft": "twofold.integrations.peft",
    "torch.distributed.checkpoint": "twofold.integrations.dcp",
}


class _AfterImport(MetaPathFinder):
    """Lets the usual finders find a project, and loads its integration once it has run."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in _AUTOMATIC or name in self._finding:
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
                    _integrate(name)

            vars(spec.loader)["exec_module"] = exec_module
        return spec


def _integrate(project: str) -> None:
    try:
        importlib.import_module(_AUTOMATIC[project])
    except (ImportError, AttributeError) as error:  # The project must still work without us.
        warnings.warn(f"twofold's layers do not work with this {project}: {error}", stacklevel=2)


sys.meta_path.insert(0, _AfterImport())
for _project in _AUTOMATIC.keys() & sys.modules.keys():
    _integrate(_project)
