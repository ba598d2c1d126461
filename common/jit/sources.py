"""Fingerprints of source code, so that an edited kernel never meets its old binary."""

import functools
import hashlib
import inspect
import site
import sys
import sysconfig
import uuid
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

_KERNEL_FOLDERS = ("common", "hopper", "blackwell")


@functools.cache
def library_fingerprint() -> str:
    """A hash of all of twofold's kernel code, since the DSL inlines whatever a kernel imports."""
    root = Path(__file__).parents[2]
    return _digest(path for name in _KERNEL_FOLDERS for path in sorted((root / name).rglob("*.py")))


def class_fingerprint(cls: type) -> str:
    """A hash of the module that defines `cls`, and of its project's modules that it imports."""
    if _is_ours(cls.__module__):
        return ""
    home = sys.modules.get(cls.__module__)
    if home is None or _file_of(home) is None:
        return uuid.uuid4().hex  # Source that cannot be read cannot be recognised again.
    found, queue = {home.__name__: home}, [home]
    while queue:
        for value in list(vars(queue.pop()).values()):
            module = _origin(value)
            if module and module.__name__ not in found and _is_project_code(module, home):
                found[module.__name__] = module
                queue.append(module)
    return _digest(path for name in sorted(found) if (path := _file_of(found[name])))


def _origin(value: object) -> ModuleType | None:
    if inspect.ismodule(value):
        return value
    if inspect.isfunction(value) or inspect.isclass(value):
        return sys.modules.get(value.__module__)
    return None


def _is_ours(module_name: str) -> bool:
    return module_name.partition(".")[0] == "twofold"


def _is_project_code(module: ModuleType, home: ModuleType) -> bool:
    path = _file_of(module)
    if path is None or _is_ours(module.__name__):
        return False
    if module.__name__.partition(".")[0] == home.__name__.partition(".")[0]:
        return True
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    return not any(path.is_relative_to(folder) for folder in installed)


def _file_of(module: ModuleType) -> Path | None:
    path = Path(vars(module).get("__file__") or "")
    return path if path.suffix == ".py" and path.is_file() else None


def _digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
