"""What a folder holds if a save is killed."""

import contextlib
import os
import shutil
from unittest import mock

_STEPS = ("replace", "rename", "symlink", "link", "unlink", "remove", "mkdir", "rmdir")


def after_each_step(folder, save, store):
    """Copies of the folder from before each change that `save` makes to it, and from the end."""
    copies, busy = [], []

    def snapshot():
        busy.append(True)
        copies.append(shutil.copytree(folder, store / str(len(copies)), symlinks=True))
        busy.clear()

    def watched(step):
        def call(*args, **kwargs):
            if not busy:
                snapshot()
            return step(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name in _STEPS:
            stack.enter_context(mock.patch.object(os, name, watched(getattr(os, name))))
        save()
    snapshot()
    return copies


def seen(folder, hidden=False):
    """The bytes of each file that a reader can open."""
    paths = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {
        str(name): path.read_bytes()
        for name, path in paths.items()
        if hidden or not any(part.startswith(".partial") for part in name.parts)
    }


def assert_is_clean(folder, files):
    assert seen(folder, hidden=True) == files
    assert not [x for x in folder.rglob("*") if x.is_symlink() or x.name.startswith(".partial")]
