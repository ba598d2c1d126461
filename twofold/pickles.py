"""Opens models that an earlier release pickled, whose classes have since moved.

A pickle names each class by its module, so each old module gets an entry in `sys.modules` that
knows only the names that pickles hold. They are imported when a pickle asks for them.
"""

import functools
import pkgutil
import sys
from types import ModuleType
from typing import Any

# For each module of 0.1.0, its pickled names and where they are now.
_MOVED = {
    "twofold.nn.checkpoints": {},
    "twofold.nn.checkpoints.loader": {
        "AmaxLimit": "twofold.integrations.checkpoints.loader:AmaxLimit",
        "Loader": "twofold.integrations.checkpoints.loader:Loader",
        "Request": "twofold.integrations.checkpoints.loader:Request",
    },
    "twofold.nn.premises": {"Premise": "twofold.nn.analysis.guards:Guard"},
    "twofold.nn.restoring": {"Restorer": "twofold.nn.convert.restoring:Restorer"},
}


def _find(module: str, name: str) -> Any:
    if name not in _MOVED[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(_MOVED[module][name])


for _name in _MOVED:
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(__getattr__=functools.partial(_find, _name), __path__=[])
