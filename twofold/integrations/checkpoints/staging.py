"""Replacing several files of a folder in one step, so that no kill leaves old and new mixed.

A rename replaces only one name at a time. So each name that will change first becomes a symbolic
link to `.partial/current/NAME`, while `current` is a link to `old`, which holds hard links to the
old files. Readers see no difference. Pointing `current` at `new` then changes all names at once,
and the new files are renamed over the links. The next save finishes or undoes one that was killed.
"""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

WORK = ".partial"
_LOCK = f"{WORK}.lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_NO_LINKS = (errno.ENOSYS, errno.EPERM, errno.EOPNOTSUPP)
_CONFIGS = ("config.json", "model_index.json")  # No reader loads a folder without one of these.


@contextlib.contextmanager
def staged(folder: Path, outdated: Callable[[], Iterable[Path]] = tuple) -> Iterator[Path]:
    """An empty folder to write in. If all goes well, its files take their places in `folder`.

    Saves to one folder take turns. Nothing is written through a link, as into the Hub's cache.

    Args:
        outdated: Gives the files to delete in the same step. It is called once this save has its
            turn, and may raise to refuse the folder.
    """
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, but a checkpoint needs a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder / _LOCK):
        _settle(folder)
        try:
            names = {path.relative_to(folder) for path in outdated()}
            (new := folder / WORK / "new").mkdir(parents=True)
            yield new
            if written := _files_in(new):
                _commit(folder, names | written)
        finally:
            _settle(folder)
        for path in folder.glob(f"{WORK}-{'?' * 8}"):  # Killed saves of 0.1.0 left these.
            shutil.rmtree(path, ignore_errors=True)


def contents(folder: Path) -> list[Path]:
    """The folder's files at any depth, and its broken links, but nothing that a save has left."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        above = Path(parent).resolve()
        folders[:] = [  # A link to a folder above would make the walk endless.
            name
            for name in folders
            if not name.startswith(WORK) and not above.is_relative_to(Path(parent, name).resolve())
        ]
        found += [Path(parent, name) for name in files if name != _LOCK]
    return sorted(path for path in found if not is_leftover(path))


def require_empty(folder: Path) -> set[Path]:
    """For `staged`, whose `outdated` it may be."""
    if folder.is_file() or contents(folder):
        raise ValueError(f"OUT must be a new or empty folder; got {folder}")
    return set()


def is_leftover(path: Path) -> bool:
    """Whether this is a killed save's link to a file that the checkpoint does not have."""
    return not path.exists() and path.is_symlink() and WORK in path.readlink().parts


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The holder deletes the lock's file, so whoever waited for that file starts again."""
    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
            try:
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def _commit(folder: Path, names: set[Path]) -> None:
    work = folder / WORK
    for name in names:
        (parent := (folder / name).parent).mkdir(parents=True, exist_ok=True)
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, but the save has such a file")
        if parent.stat().st_dev != work.stat().st_dev:
            raise OSError(f"{parent} is on another file system than {folder}: save to a new folder")
        (work / "old" / name).parent.mkdir(parents=True, exist_ok=True)
    for name in _files_in(work / "new"):
        _sync(work / "new" / name)
    existing = [name for name in _configs_last(names) if os.path.lexists(folder / name)]
    try:
        (work / "current").symlink_to("old")
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        # On exFAT and the like, the folder is without a config for a moment, and so is not loaded.
        for name in reversed(existing):
            (folder / name).replace(work / "old" / name)
        (work / "new").replace(work / "current")
        return
    for name in existing:
        _duplicate(folder / name, work / "old" / name)
    for name in sorted(names):
        _replace_by_link(folder / name, _link_target(folder, name), work)
    _sync(folder)
    _replace_by_link(work / "current", Path("new"), work)
    _sync(work)


def _settle(folder: Path) -> None:
    """Puts the files that `current` leads to in their places, and deletes all the rest."""
    work = folder / WORK
    old, new, current = work / "old", work / "new", work / "current"
    kept = current if os.path.lexists(current) else old
    for name in _configs_last(_files_in(old) | _files_in(new) | _files_in(current)):
        path = folder / name
        is_ours = path.is_symlink() and path.readlink() == _link_target(folder, name)
        if os.path.lexists(kept / name) and (is_ours or not os.path.lexists(path)):
            (kept / name).replace(path)
        elif is_ours:
            path.unlink()
    for path in (old, work):  # In this order, or a kill could leave `old` to be restored.
        if path.exists():
            shutil.rmtree(path)


def _files_in(folder: Path) -> set[Path]:
    walk = os.walk(folder)
    return {Path(parent, name).relative_to(folder) for parent, _, files in walk for name in files}


def _configs_last(names: Iterable[Path]) -> list[Path]:
    return sorted(names, key=lambda name: (name.name in _CONFIGS, name))


def _link_target(folder: Path, name: Path) -> Path:
    """It is relative, so that the folder may be moved or copied after a kill."""
    target = folder.resolve() / WORK / "current" / name
    return Path(os.path.relpath(target, (folder / name).parent.resolve()))


def _replace_by_link(path: Path, target: Path, work: Path) -> None:
    (link := work / "link").symlink_to(target)
    link.replace(path)


def _duplicate(path: Path, twin: Path) -> None:
    if path.is_symlink():
        twin.symlink_to(path.parent.resolve() / path.readlink())
        return
    try:
        twin.hardlink_to(path)
    except OSError:  # It is another user's file, or the file system has no hard links.
        shutil.copy2(path, twin)


def _sync(path: Path) -> None:
    """Waits for the disk, so that a loss of power is no worse than a kill."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
