import fcntl
import multiprocessing
import os
import signal
import time

import pytest

from twofold.common.jit import cache

pytestmark = [
    pytest.mark.usefixtures("empty_cache"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
fork = multiprocessing.get_context("fork")


def never(reason):
    raise AssertionError(f"made again, as {reason}")


@pytest.mark.parametrize(
    ("umask", "modes"), [(0o022, (0o755, 0o644)), (0, (0o755, 0o644)), (0o077, (0o700, 0o600))]
)
def test_an_entry_is_made_once_and_only_its_owner_may_write_it(empty_cache, umask, modes):
    before = os.umask(umask)
    try:
        assert cache.fetch("x", lambda reason: b"code") == b"code"
    finally:
        os.umask(before)
    assert cache.fetch("x", never) == b"code"
    assert tuple(path.stat().st_mode & 0o777 for path in (empty_cache, empty_cache / "x")) == modes


@pytest.mark.parametrize("closed", [".", "x.o"])
def test_a_cache_closed_to_this_user_is_not_taken_for_empty(closed_cache, closed, caplog):
    with closed_cache(closed):
        assert b"cannot be read" in cache.fetch("x.o", str.encode)
        with pytest.raises(PermissionError):
            cache.count_kernels()
    assert "chmod -R a+rX" in caplog.text


def test_another_user_reads_the_cache(closed_cache):
    with closed_cache(None):
        assert (cache.fetch("x.o", never), cache.count_kernels()) == (b"code", 1)


def test_the_default_folder_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("TWOFOLD_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_dir() == tmp_path / "twofold"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.cache_dir() == tmp_path / ".cache/twofold"


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: b"X" + data[1:]],
    ids=["empty", "cut", "changed"],
)
def test_a_damaged_entry_is_made_again(empty_cache, damage):
    cache.fetch("x", lambda reason: b"code")
    (empty_cache / "x").write_bytes(damage((empty_cache / "x").read_bytes()))
    assert b"damaged" in cache.fetch("x", str.encode)
    assert b"damaged" in cache.fetch("x", never)


def test_of_racing_processes_one_makes_the_entry(tmp_path):
    def make(reason):
        (tmp_path / f"made-by-{os.getpid()}").touch()
        time.sleep(0.2)
        return b"code"

    def racer():
        os._exit(cache.fetch("x", make) != b"code")

    racers = [fork.Process(target=racer) for _ in range(8)]
    for process in racers:
        process.start()
    for process in racers:
        process.join()
    assert [process.exitcode for process in racers] == [0] * 8
    assert len(list(tmp_path.glob("made-by-*"))) == 1


def test_a_killed_writer_blocks_nobody(empty_cache):
    def die(reason):
        (empty_cache / "x.part").write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)

    writer = fork.Process(target=cache.fetch, args=("x", die))
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    assert cache.fetch("x", lambda reason: b"code") == cache.fetch("x", never) == b"code"


@pytest.mark.parametrize("killed", [False, True])
def test_a_fork_while_an_entry_is_made_does_not_keep_its_lock(empty_cache, killed):
    (ready, say_ready), (finish, say_finish) = os.pipe(), os.pipe()

    def make(reason):
        if not os.fork():
            os.write(say_ready, b".")
            os._exit(len(os.read(finish, 1)))
        os.read(ready, 1)
        if killed:
            os.kill(os.getpid(), signal.SIGKILL)
        return b"code"

    writer = fork.Process(target=cache.fetch, args=("x", make))
    writer.start()
    writer.join()
    try:
        with open(empty_cache / "x.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises if it is held
    finally:
        os.write(say_finish, b".")
    assert writer.exitcode == -signal.SIGKILL * killed


def test_a_cache_that_cannot_be_written_is_done_without(empty_cache, caplog):
    empty_cache.write_text("a file, where the folder should be")
    assert cache.fetch("x", lambda reason: b"code") == b"code"
    assert "cannot write" in caplog.text
    with pytest.raises(OSError, match="TWOFOLD_CACHE_DIR"):
        cache.require_writable()


def test_a_hit_writes_nothing(empty_cache):
    cache.fetch("x", lambda reason: b"code")
    (empty_cache / "x.lock").unlink()
    cache.fetch("x", never)
    assert os.listdir(empty_cache) == ["x"]
