"""The disk cache: named byte strings that survive races, kills and damage.

An entry is one file, its payload followed by the payload's SHA-256. It appears by a rename, so a
killed writer leaves no half of one, and a damaged one reads as missing.
"""

import contextlib
import fcntl
import hashlib
import io
import logging
import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

_DIGEST_BYTES = hashlib.sha256().digest_size

# Entries are code that will be run, so only their owner may write them. Others may read them, as
# far as the umask allows: an image is often built by root and served by another user.
_FOLDER_MODE, _ENTRY_MODE = 0o755, 0o644

log = logging.getLogger("twofold")

_open_locks: set[io.FileIO] = set()


def cache_dir() -> Path:
    if chosen := os.environ.get("TWOFOLD_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "twofold"


def digest_of(key: object) -> str:
    """The part of an entry's name that stands for `key`, by its `repr`."""
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def read(name: str) -> bytes | None:
    """The entry's payload, or None if it is missing, unreadable or damaged."""
    try:
        data = (cache_dir() / name).read_bytes()
    except OSError:
        return None
    payload, digest = data[:-_DIGEST_BYTES], data[-_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == digest else None


def fetch(name: str, make: Callable[[str], bytes]) -> bytes:
    """The entry's payload, from `make(reason)` if need be. Of racing processes, one makes it."""
    if (payload := read(name)) is not None:
        return payload
    path = cache_dir() / name
    with _lock(path) as locked:
        if (payload := read(name)) is not None:
            return payload
        denied = _is_denied(path)
        if denied:
            log.warning("this user may not read %s; %s", path, sharing_advice())
        damaged = "its entry is damaged" if os.path.exists(path) else "it is not"
        state = "it cannot be read" if denied else damaged
        payload = make(f"{state} in the cache at {path.parent}")
        if not (locked and _write(path, payload)) and not denied:
            log.warning("cannot write to %s; the next process will redo %s", path.parent, name)
        return payload


def fetch_unless_capturing(name: str, make: Callable[[str], bytes]) -> bytes | None:
    """`fetch` for a `make` that uses the GPU: in a graph capture, a missing entry gives None."""
    return read(name) if torch.cuda.is_current_stream_capturing() else fetch(name, make)


def count_kernels() -> int:
    """Raises a PermissionError if the folder, or any kernel in it, is closed to this user."""
    try:
        kernels = [path for path in cache_dir().iterdir() if path.suffix == ".o"]
    except (FileNotFoundError, NotADirectoryError):
        return 0
    if denied := next(filter(_is_denied, kernels), None):
        raise PermissionError(f"this user may not read {denied}")
    return len(kernels)


def sharing_advice() -> str:
    folder = shlex.quote(str(cache_dir()))
    return f"its owner can run chmod -R a+rX {folder}, and the folders above it must be open too"


def require_writable() -> None:
    """Raises unless entries can be saved, for callers that compile only to fill the cache."""
    with _lock(cache_dir() / "writable") as locked:
        if not (locked and os.access(cache_dir(), os.W_OK)):
            raise OSError(f"cannot write to the cache at {cache_dir()}; set TWOFOLD_CACHE_DIR")


def _is_denied(path: Path) -> bool:
    try:
        path.open("rb").close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[bool]:
    """Holds the entry's lock, if it can be had. The system frees the lock of a killed holder."""
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(_FOLDER_MODE, parents=True, exist_ok=True)
            file = stack.enter_context(io.FileIO(f"{path}.lock", "w"))
            _open_locks.add(file)
            stack.callback(_open_locks.discard, file)
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(_unlock, file)
        except OSError:
            locked = False
        else:
            locked = True
        yield locked


def _unlock(file: io.FileIO) -> None:
    """Closing is not enough, since a fork from C code runs no handlers and keeps the file open."""
    if not file.closed:
        fcntl.flock(file, fcntl.LOCK_UN)


def _close_inherited_locks() -> None:
    """A forked child shares its parent's locks, and would keep them if the parent were killed."""
    while _open_locks:
        _open_locks.pop().close()


os.register_at_fork(after_in_child=_close_inherited_locks)


def _write(path: Path, payload: bytes) -> bool:
    draft = Path(f"{path}.part")
    try:
        draft.unlink(missing_ok=True)  # A killed writer may have left one.
        draft.touch(_ENTRY_MODE, exist_ok=False)
        draft.write_bytes(payload + hashlib.sha256(payload).digest())
        draft.replace(path)
    except OSError:
        return False
    return True
