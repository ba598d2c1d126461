"""Writing the files that a command's flags name."""

import os
import shutil
from pathlib import Path


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, such as /dev/stdout, which cannot be written over."""
    return path.exists() and not (path.is_file() or path.is_dir())


def require_savable(flag: str, path: Path | None) -> None:
    """Called before the work, so that none is lost."""
    if path is None:
        return
    target = Path(os.path.realpath(path))
    if os.path.exists(path):
        savable = not path.is_dir() and os.access(path, os.W_OK)
    else:  # A link that is left after resolving is a loop.
        savable = _takes_new_files(target.parent) and not target.is_symlink()
    if not savable:
        raise ValueError(f"{flag} must be a file that can be written; got {path}")


def save(path: Path, data: bytes) -> None:
    """Writes through any link, and keeps the file's mode.

    The file is replaced in one step, so that a kill or a full disk leaves the old one whole.
    Where a new file could not stand in for the old, it is written in place.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".twofold-{os.getpid()}.part")
    try:
        if path.exists() and not _is_replaceable(target):
            path.write_bytes(data)
            return
        try:
            draft.write_bytes(data)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None


def _is_replaceable(target: Path) -> bool:
    if not target.is_file() or os.path.ismount(target) or not _takes_new_files(target.parent):
        return False
    status = target.stat()
    return status.st_nlink == 1 and status.st_uid == os.geteuid()


def _takes_new_files(folder: Path) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)
